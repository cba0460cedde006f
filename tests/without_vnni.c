/* Preloaded, this makes a Python process see an x86 CPU with nothing newer than AVX2.
 *
 * Linux makes each CPUID instruction of the process fault, and the handler answers in its place.
 * Libraries then choose their AVX2 kernels, which run at full speed.
 */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static int active;
/* The handler that the program asked for, such as faulthandler's. It gets the real faults. */
static struct sigaction theirs;

static int real_sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    static __typeof__(sigaction) *real;
    if (!real) real = dlsym(RTLD_NEXT, "sigaction");
    return real(number, action, old);
}

int sigaction(int number, const struct sigaction *action, struct sigaction *old) {
    if (!active || number != SIGSEGV) return real_sigaction(number, action, old);
    if (old) *old = theirs;
    if (action) theirs = *action;
    return 0;
}

static void answer_cpuid(int number, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    const unsigned char *code = (const unsigned char *)registers[REG_RIP];
    if (info->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
        active = 0;
        real_sigaction(number, &theirs, NULL);
        raise(number);
        return;
    }
    unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
    __cpuid_count(leaf, subleaf, a, b, c, d);
    syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
    if (leaf == 7 && subleaf == 0) b &= ~0xdc230000, c &= ~0x5842, d &= ~0x3c0010c; /* AVX-512, AMX */
    if (leaf == 7 && subleaf == 1) a = d = 0; /* AVX-VNNI, bf16, AVX10 */
    registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
    registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
    if (!dlsym(RTLD_DEFAULT, "Py_Initialize")) return; /* a shell or a browser, say */
    struct sigaction ours = {.sa_sigaction = answer_cpuid, .sa_flags = SA_SIGINFO};
    real_sigaction(SIGSEGV, &ours, &theirs);
    active = 1;
    if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
        perror("This machine cannot hide its instructions");
        _exit(77);
    }
}
