/* devsan, a sanitizer for GPU memory: scopes, options, fault injection and sub-allocators.
 *
 * To have the checker in a program, build it with `devsan config --cflags --libs`, or run it by
 * `devsan run`. This header needs neither. With no checker in the process every call does nothing
 * and returns zero, so a library can keep a copy of this file and ship with its calls in place.
 *
 * Valid as C99 and C++98. Every function may be called from any thread.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef DEVSAN_H
#define DEVSAN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Nonzero if the checker is in this process. */
int devsan_is_active(void);

/* Sets options, written as in DEVSAN_OPTIONS, which still has the last word. Returns NULL, or else
 * changes nothing and returns why; the text lasts until this thread's next call of this function. */
const char *devsan_set_options(const char *options);

/* Opens a scope, such as a test or one fuzz input, and charges this thread's buffers and findings
 * to it. Scopes nest. A thread that has opened none works for the main thread's. `name` is copied
 * into reports, and may be NULL. */
uint64_t devsan_scope_begin(const char *name);

/* Reads the redzones of the scope's buffers, and reports those that are still live as leaks.
 * Returns how many distinct findings the scope had, even if earlier scopes had the same. */
size_t devsan_scope_end(uint64_t scope);

/* Gives the live buffers of `scope` to the open scope `heir`, or to the process if that is 0, so
 * that they are leaks only when the heir ends. Use it for caches, which outlast a scope. */
void devsan_scope_hand_over(uint64_t scope, uint64_t heir);

/* The reports of the scope that this thread ended last, as plain text. Never NULL. The text lasts
 * until this thread ends another scope. */
const char *devsan_scope_report(void);

/* The buffer or chunk that `ptr` points into is meant to last: it is never a leak. Its other
 * checks go on. NULL is ignored. */
void devsan_ignore(const void *ptr);

/* Reads every redzone of the process now. Returns the number of new findings. */
size_t devsan_check(void);

/* Makes the nth allocation from now, counted from 1, fail as out of memory; 0 takes that back.
 * Only allocations of the current scope count, and the request ends with it. */
void devsan_fail_alloc(uint64_t nth);

/* A sub-allocator divides [base, base + size). Its chunks are then checked as buffers. */
void devsan_pool_create(const void *base, size_t size);
/* Call this before the chunk is handed out. NULL is ignored. */
void devsan_pool_alloc(const void *ptr, size_t size);
/* Call this before the chunk can be handed out again. NULL is ignored. */
void devsan_pool_free(const void *ptr);
/* Chunks that are still out are leaks. */
void devsan_pool_destroy(const void *base);

/* The rest makes the functions optional. Each name becomes an expression that gives the checker's
 * function or else an idle one, so arguments are always evaluated and no frame is added. */

#if !defined __linux__ || !defined __x86_64__ || !defined __GNUC__
#define DEVSAN_FIND_(found, name) found = 0
#elif defined __PIC__
#define DEVSAN_FIND_(found, name) found = name
#define DEVSAN_WEAK_(declaration) declaration __attribute__((weak, visibility("default")));
#else
/* Code for a fixed address would have the linker settle, for good, that the function is absent. */
#define DEVSAN_FIND_(found, name) \
    __asm__(".weak " #name "\n\tmovq " #name "@GOTPCREL(%%rip), %0" : "=r"(found))
#endif

#ifndef DEVSAN_WEAK_
#define DEVSAN_WEAK_(declaration)
#endif

#define DEVSAN_OPTIONAL_(result, name, parameters, idle) \
    DEVSAN_WEAK_(result name parameters)                 \
    typedef result name##_type_ parameters;              \
    static inline result name##_idle_ parameters { idle; } \
    static inline name##_type_ *name##_(void) {          \
        name##_type_ *found;                             \
        DEVSAN_FIND_(found, name);                       \
        return found ? found : name##_idle_;             \
    }

DEVSAN_OPTIONAL_(int, devsan_is_active, (void), return 0)
DEVSAN_OPTIONAL_(const char *, devsan_set_options, (const char *a), (void)a; return NULL)
DEVSAN_OPTIONAL_(uint64_t, devsan_scope_begin, (const char *a), (void)a; return 0)
DEVSAN_OPTIONAL_(size_t, devsan_scope_end, (uint64_t a), (void)a; return 0)
DEVSAN_OPTIONAL_(void, devsan_scope_hand_over, (uint64_t a, uint64_t b), (void)a; (void)b)
DEVSAN_OPTIONAL_(const char *, devsan_scope_report, (void), return "")
DEVSAN_OPTIONAL_(void, devsan_ignore, (const void *a), (void)a)
DEVSAN_OPTIONAL_(size_t, devsan_check, (void), return 0)
DEVSAN_OPTIONAL_(void, devsan_fail_alloc, (uint64_t a), (void)a)
DEVSAN_OPTIONAL_(void, devsan_pool_create, (const void *a, size_t b), (void)a; (void)b)
DEVSAN_OPTIONAL_(void, devsan_pool_alloc, (const void *a, size_t b), (void)a; (void)b)
DEVSAN_OPTIONAL_(void, devsan_pool_free, (const void *a), (void)a)
DEVSAN_OPTIONAL_(void, devsan_pool_destroy, (const void *a), (void)a)

#undef DEVSAN_FIND_
#undef DEVSAN_WEAK_
#undef DEVSAN_OPTIONAL_

#define devsan_is_active devsan_is_active_()
#define devsan_set_options devsan_set_options_()
#define devsan_scope_begin devsan_scope_begin_()
#define devsan_scope_end devsan_scope_end_()
#define devsan_scope_hand_over devsan_scope_hand_over_()
#define devsan_scope_report devsan_scope_report_()
#define devsan_ignore devsan_ignore_()
#define devsan_check devsan_check_()
#define devsan_fail_alloc devsan_fail_alloc_()
#define devsan_pool_create devsan_pool_create_()
#define devsan_pool_alloc devsan_pool_alloc_()
#define devsan_pool_free devsan_pool_free_()
#define devsan_pool_destroy devsan_pool_destroy_()

#ifdef __cplusplus
}
#endif

#endif
