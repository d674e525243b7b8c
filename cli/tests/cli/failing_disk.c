// Preloaded into a node, this makes its disk fail. While the file $ARMED exists, each call that opens,
// writes, syncs or removes a file is a step. From step $STEP on, the folder $STRUCK exists, and $FAULT
// decides: "kill" ends the process, "full" fails writes, and "descriptors" fails opening.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

static atomic_int steps;

// Whether this call fails, which it does with `error` if the fault is `its_fault`.
static int fails(const char *its_fault, int error) {
    const char *fault = getenv("FAULT");
    int kills = strcmp(fault, "kill") == 0;
    if (!kills && strcmp(fault, its_fault) != 0) return 0;
    if (access(getenv("ARMED"), F_OK) != 0 || steps++ < atoi(getenv("STEP"))) return 0;
    mkdir(getenv("STRUCK"), 0700);
    if (kills) raise(SIGKILL);
    errno = error;
    return 1;
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return fails("descriptors", EMFILE) ? -1 : REAL(open64)(path, flags, mode);
}

ssize_t write(int file, const void *bytes, size_t count) {
    struct stat about;
    int is_on_disk = fstat(file, &about) == 0 && S_ISREG(about.st_mode);
    return is_on_disk && fails("full", ENOSPC) ? -1 : REAL(write)(file, bytes, count);
}

int fsync(int file) { return fails("full", ENOSPC) ? -1 : REAL(fsync)(file); }

int fdatasync(int file) { return fails("full", ENOSPC) ? -1 : REAL(fdatasync)(file); }

int unlink(const char *path) { return fails("none", 0) ? -1 : REAL(unlink)(path); }
