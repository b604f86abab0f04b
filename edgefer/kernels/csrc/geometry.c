/* The box, crop region and head pose of a detected face. */
#include <math.h>

#include "kernels.h"

static const double DEGREES_PER_RADIAN = 180 / M_PI;
/* These are least-squares fits to the rigid pose of MediaPipe's face mesh; benchmarks/head_pose.py gives the error.
 * The face's width at the eyes and mouth is a fixed multiple of the nose's depth, which determines the yaw. */
static const double WIDTH_PER_NOSE_DEPTH = 1.65;
/* Raising the chin moves the nose towards the eyes. So does a smile, which the widths compensate for. */
static const double PITCH_OFFSET = 128.4;
static const double PITCH_PER_NOSE_DROP = -311.5;
static const double PITCH_PER_MOUTH_WIDTH = 41.8;
static const double PITCH_PER_EYE_WIDTH = 11.9;

typedef struct {
    double x, y;
} Vector;

INLINE Vector subtract(Vector a, Vector b) { return (Vector){a.x - b.x, a.y - b.y}; }
INLINE Vector get_midpoint(Vector a, Vector b) { return (Vector){(a.x + b.x) / 2, (a.y + b.y) / 2}; }
INLINE double dot(Vector a, Vector b) { return a.x * b.x + a.y * b.y; }
INLINE double norm(Vector a) { return sqrt(dot(a, a)); }
INLINE double clamp(double value, double low, double high) { return value < low ? low : value > high ? high : value; }

INLINE Vector get_landmark(const Detection *face, int index) {
    return (Vector){face->landmarks[2 * index], face->landmarks[2 * index + 1]};
}

double compute_box(const Detection *face, double image_width, double image_height, double *box) {
    /* The box encloses the ellipse of the face, so that it follows the roll. */
    const double cosine = cos(face->angle), sine = sin(face->angle);
    const double width = norm((Vector){face->width * cosine, face->height * sine});
    const double height = norm((Vector){face->width * sine, face->height * cosine});
    box[0] = clamp(face->x - width / 2, 0, image_width);
    box[1] = clamp(face->y - height / 2, 0, image_height);
    box[2] = clamp(face->x + width / 2, 0, image_width) - box[0];
    box[3] = clamp(face->y + height / 2, 0, image_height) - box[1];
    return box[2] * box[3] / (width * height);
}

SamplingRegion frame_face(const Detection *face, Framing framing) {
    const double angle = fabs(face->angle) < framing.min_angle ? 0 : face->angle;
    const double shift = framing.shift * face->size;
    const double step = framing.scale * face->size / framing.tensor_height;
    if (!shift) return (SamplingRegion){face->x, face->y, step, angle};
    return (SamplingRegion){face->x - shift * sin(angle), face->y + shift * cos(angle), step, angle};
}

bool are_overlapping(const Detection *first, const Detection *second, double max_distance) {
    const double limit = max_distance * (first->width > second->width ? first->width : second->width);
    return fabs(first->x - second->x) < limit && fabs(first->y - second->y) < limit;
}

bool is_in_bounds(const Detection *face, double image_width, double image_height, double min_size) {
    const bool inside = face->x >= 0 && face->x < image_width && face->y >= 0 && face->y < image_height;
    return inside && face->size >= min_size && face->size <= 2 * image_width && face->size <= 2 * image_height;
}

double compute_eye_span(const Detection *face) {
    return norm(subtract(get_landmark(face, 1), get_landmark(face, 0))) / face->size;
}

void estimate_head_pose(const Detection *face, double *angles) {
    const Vector eyes = get_midpoint(get_landmark(face, 0), get_landmark(face, 1));
    const Vector eye_line = subtract(get_landmark(face, 1), get_landmark(face, 0));
    const Vector mouth_line = subtract(get_landmark(face, 4), get_landmark(face, 3));
    const Vector nose = subtract(get_landmark(face, 2), eyes);
    const Vector midline = subtract(get_midpoint(get_landmark(face, 3), get_landmark(face, 4)), eyes);

    const Vector lateral_axis = {midline.y, -midline.x};
    const double face_width = dot(get_midpoint(eye_line, mouth_line), lateral_axis);
    const double yaw = atan2(WIDTH_PER_NOSE_DEPTH * dot(nose, lateral_axis), face_width);

    /* Unit vectors of the upright face, divided by the eye-to-mouth distance, which yaw does not change. */
    const double length = fmax(norm(midline), 1e-9);
    const Vector right = {cos(face->angle) / length, sin(face->angle) / length};
    const Vector down = {-right.y, right.x};
    const double pitch = PITCH_OFFSET + PITCH_PER_NOSE_DROP * dot(nose, down) +
                         PITCH_PER_MOUTH_WIDTH * dot(mouth_line, right) + PITCH_PER_EYE_WIDTH * dot(eye_line, right);

    angles[0] = clamp(yaw * DEGREES_PER_RADIAN, -90, 90);
    angles[1] = clamp(pitch, -90, 90);
    angles[2] = remainder(face->angle * DEGREES_PER_RADIAN, 360);
}
