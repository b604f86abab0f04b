"""Face detection: the finder proposes regions, the follower refines them, and the checker accepts or rejects them."""

from __future__ import annotations

import math
from contextlib import ExitStack, closing, contextmanager
from typing import Iterator, Sequence

from edgefer.engines.base import EngineOptions
from edgefer.engines.discovery import locate_model
from edgefer.errors import EngineError, InputError
from edgefer.kernels import Decoder, Detection, Image
from edgefer.kernels.geometry import create_framer, create_overlap_test, is_in_bounds
from edgefer.metadata.artifacts import DEFAULT_ARBITER, DEFAULT_CHECKER, DEFAULT_FINDER, DEFAULT_FOLLOWER
from edgefer.metadata.manifest import Task
from edgefer.vision.network import Network
from edgefer.vision.tiles import get_search_regions

PROPOSAL_SCORE = 0.15
FAST_PROPOSAL_SCORE = 0.35
RETRY_SCORE = 0.25  # A proposal this strong is retried at each 90-degree rotation, since its roll may be wrong.
CANDIDATE_SCORE = 0.15  # Below this follower score, the checker is not run.
CONFIDENT_SCORE = 0.9  # Below this follower score, the checker locates a known face again.
KEEP_SCORE = 0.4  # The checker's score that keeps a known face.
ACCEPT_SCORE = 0.985  # The mean of two checker scores that accepts a new face.
FOLLOWER_ACCEPT_SCORE = 0.95  # For the arbiter, and for a follower that decides without the checker.
MIN_FACE_PX = 9
MAX_STEADY_SHIFT = 0.15  # In face sizes. After a longer move, a second pass locates the face better.
SAME_FACE_DISTANCE = 0.45  # In widths of the wider face.
TOUCHING_DISTANCE = 1.2  # In the same unit.
MAX_FACES = 1000
MAX_UPRIGHT_ANGLE = 0.15  # Radians. Within this, the follower's region is not rotated, and so reads fewer rows.
ROTATION_STEP_ORDER = (0, 2, 1, 3)

overlaps_any = create_overlap_test(SAME_FACE_DISTANCE)
touches_any = create_overlap_test(TOUCHING_DISTANCE)


def has_moved(previous: Detection, face: Detection) -> bool:
    """Return whether `face` is further than MAX_STEADY_SHIFT from `previous`."""
    return math.hypot(face.x - previous.x, face.y - previous.y) > MAX_STEADY_SHIFT * face.size


class Proposer:
    """Runs a finder over the tiles of an image, and keeps the proposals that reach `min_score`."""

    def __init__(self, network: Network, min_score: float) -> None:
        self.network = network
        self.min_score = min_score
        self.decode = Decoder(network.engine.output.scale, network.engine.output.zero_point).decode_faces

    def propose(self, image: Image, min_face_px: float) -> list[Detection]:
        """Return the regions of `image` that may hold a face of at least `min_face_px`, the strongest first."""
        tile = self.network.spec.input
        regions = get_search_regions((image.width, image.height), (tile.width, tile.height), min_face_px)
        proposals = [
            proposal
            for region, grid in zip(regions, self.network.run([(image, region) for region in regions]))
            for proposal in self.decode(grid, region, self.min_score)
            if is_in_bounds(proposal, image.width, image.height, MIN_FACE_PX)
        ]
        return sorted(proposals, reverse=True)


class Refiner:
    """Runs a network that locates the face in an upright crop around a candidate: a follower or a checker."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.frame_face = create_framer(network.spec.input, min_angle=MAX_UPRIGHT_ANGLE)
        self.decode = Decoder(network.engine.output.scale, network.engine.output.zero_point).decode_faces

    def refine_faces(self, image: Image, candidates: Sequence[Detection], min_score: float) -> list[Detection | None]:
        """Return the face near each of `candidates`, or None if it scores below `min_score` or is out of bounds."""
        crops = [(image, self.frame_face(candidate)) for candidate in candidates]
        faces: list[Detection | None] = []
        for (_, region), cell in zip(crops, self.network.run(crops)):
            found = self.decode(cell, region, min_score)
            is_valid = found and is_in_bounds(found[0], image.width, image.height, MIN_FACE_PX)
            faces.append(found[0] if is_valid else None)
        return faces

    def refine_face(self, image: Image, candidate: Detection | None, min_score: float) -> Detection | None:
        """Refine one `candidate` as `refine_faces` does. None gives None."""
        return candidate and self.refine_faces(image, [candidate], min_score)[0]

    def score_face(self, image: Image, face: Detection) -> Detection:
        """Return the network's output at `face`, whatever its score and position."""
        region = self.frame_face(face)
        if found := self.decode(self.network.run([(image, region)])[0], region, 0.0):
            return found[0]
        raise EngineError(f"{self.network.path} returned invalid scores. Export it again at a higher precision.")


class Detector:
    """Searches images for faces, and follows known ones.

    `fast_finder` replaces `finder` in a fast search. `arbiter` is an independently trained follower, which decides on
    the new faces that `checker` is unsure of, and follows faces that touch.
    """

    def __init__(
        self,
        finder: Network,
        follower: Network,
        checker: Network,
        fast_finder: Network | None = None,
        arbiter: Network | None = None,
    ) -> None:
        self.finder = Proposer(finder, PROPOSAL_SCORE)
        self.fast_finder = Proposer(fast_finder, FAST_PROPOSAL_SCORE) if fast_finder else self.finder
        self.follower = Refiner(follower)
        self.checker = Refiner(checker)
        self.arbiter = Refiner(arbiter) if arbiter else None
        # A follower without occlusion outputs predates the checker. It may have been trained on a camera that the
        # checker has never seen, so its own score decides what is a face.
        self.verifier = self.checker if follower.spec.named_outputs else self.follower
        self.candidate_score = CANDIDATE_SCORE if follower.spec.named_outputs else KEEP_SCORE

    def follow(self, image: Image, known: Sequence[Detection]) -> list[Detection | None]:
        """Return where each of the `known` faces of the previous frame is now, or None if it is lost."""
        faces = self.follower.refine_faces(image, known, self.candidate_score)
        for index, (previous, face) in enumerate(zip(known, faces)):
            if face and (face.score < CONFIDENT_SCORE or has_moved(previous, face)):
                faces[index] = self.verifier.refine_face(image, face, KEEP_SCORE)
        if self.arbiter and len(known) > 1:
            # The default follower blends two faces that touch, which would exchange their tracks.
            for index, previous in enumerate(known):
                if touches_any(previous, known[:index]) or touches_any(previous, known[index + 1 :]):
                    face = self.arbiter.refine_face(image, previous, KEEP_SCORE)
                    if face and has_moved(previous, face):
                        face = self.arbiter.refine_face(image, face, KEEP_SCORE)
                    faces[index] = face
        return faces

    def confirm_proposal(self, image: Image, proposal: Detection) -> Detection | None:
        """Return the face at `proposal`, or None if there is none."""
        for rotation_steps in ROTATION_STEP_ORDER if proposal.score >= RETRY_SCORE else (0,):
            rotated = proposal._replace(angle=proposal.angle + rotation_steps * math.pi / 2)
            candidate = self.follower.refine_face(image, rotated, self.candidate_score)
            if self.verifier is self.checker:
                face = self.verify_candidate(image, candidate)
            else:
                face = self.follower.refine_face(image, candidate, FOLLOWER_ACCEPT_SCORE)
            if face:
                return face
        return None

    def verify_candidate(self, image: Image, candidate: Detection | None) -> Detection | None:
        """Return the face at `candidate` if the checker is sure of it, or if the checker and the arbiter agree."""
        candidate = self.follower.refine_face(image, candidate, self.candidate_score)
        first = self.checker.refine_face(image, candidate, KEEP_SCORE)
        second = self.checker.refine_face(image, first, KEEP_SCORE)
        if first is None or second is None:
            return None
        if (first.score + second.score) / 2 >= ACCEPT_SCORE:
            return second
        if self.arbiter and self.arbiter.refine_face(image, second, FOLLOWER_ACCEPT_SCORE):
            return second
        return None

    def propose(self, image: Image, min_face_px: float) -> list[Detection]:
        """Return the finder's proposals, the strongest first."""
        return self.finder.propose(image, min_face_px)

    def search(
        self, image: Image, min_face_px: float, known: Sequence[Detection] = (), fast: bool = False
    ) -> list[Detection]:
        """Return the faces that are not among `known`. A `fast` search misses more small, covered and rotated ones.

        Raises InputError if there are more than MAX_FACES in all.
        """
        finder = self.fast_finder if fast else self.finder
        faces = list(known)
        for proposal in finder.propose(image, min_face_px):
            if overlaps_any(proposal, faces):
                continue
            face = self.confirm_proposal(image, proposal)
            if face and not overlaps_any(face, faces):
                faces.append(face)
            if len(faces) > MAX_FACES:
                raise InputError(
                    f"The image has more than {MAX_FACES} faces, the limit for one image. "
                    "Crop it into parts, or raise --min-face."
                )
        return faces[len(known) :]


@contextmanager
def open_bundled_detector() -> Iterator[Detector]:
    """Open a detector with the default networks."""
    with ExitStack() as stack:

        def load_network(name: str, task: Task) -> Network:
            return stack.enter_context(closing(Network.load(locate_model(name), task, EngineOptions())))

        finder = load_network(DEFAULT_FINDER, "find")
        follower = load_network(DEFAULT_FOLLOWER, "follow")
        checker = load_network(DEFAULT_CHECKER, "follow")
        yield Detector(finder, follower, checker, arbiter=load_network(DEFAULT_ARBITER, "follow"))
