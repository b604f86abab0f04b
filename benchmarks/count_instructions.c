/* A qemu plugin. At each lseek(MARKER_DESCRIPTOR, ...) of the guest, it prints the instructions executed since the
 * last one. Distributions do not package qemu-plugin.h, so the few declarations that it needs are repeated here. */
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

enum { AARCH64_LSEEK = 62, MARKER_DESCRIPTOR = 987654, CALLBACK_READS_NO_REGISTERS = 0 };

struct qemu_plugin_tb;
size_t qemu_plugin_tb_n_insns(const struct qemu_plugin_tb *block);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(uint64_t, struct qemu_plugin_tb *));
void qemu_plugin_register_vcpu_tb_exec_cb(struct qemu_plugin_tb *block, void (*callback)(unsigned, void *), int flags,
                                          void *data);
void qemu_plugin_register_vcpu_syscall_cb(uint64_t id, void (*callback)(uint64_t, unsigned, int64_t, uint64_t, uint64_t,
                                                                        uint64_t, uint64_t, uint64_t, uint64_t,
                                                                        uint64_t, uint64_t));

int qemu_plugin_version = PLUGIN_API_VERSION;
static uint64_t instruction_count;

/* Only the main thread counts: every pipeline is limited to one thread, and idle pools may spin. */
static void on_execute(unsigned thread, void *length) {
    if (thread == 0) instruction_count += (uintptr_t)length;
}

static void on_translate(uint64_t id, struct qemu_plugin_tb *block) {
    void *length = (void *)qemu_plugin_tb_n_insns(block);
    qemu_plugin_register_vcpu_tb_exec_cb(block, on_execute, CALLBACK_READS_NO_REGISTERS, length);
}

static void on_syscall(uint64_t id, unsigned thread, int64_t number, uint64_t descriptor, uint64_t a2, uint64_t a3,
                       uint64_t a4, uint64_t a5, uint64_t a6, uint64_t a7, uint64_t a8) {
    if (number != AARCH64_LSEEK || descriptor != MARKER_DESCRIPTOR) return;
    fprintf(stderr, "instruction_count=%" PRIu64 "\n", instruction_count);
    instruction_count = 0;
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate);
    qemu_plugin_register_vcpu_syscall_cb(id, on_syscall);
    return 0;
}
