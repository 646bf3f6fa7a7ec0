// Fails each GoogleTest test for its own devsan findings. Including this header in one file of the
// test program is all it takes; with no devsan in the process it does nothing.
#ifndef DEVSAN_GTEST_H
#define DEVSAN_GTEST_H

#include <gtest/gtest.h>

#include <string>

#include "devsan.h"

namespace devsan {
namespace internal {

// A test's scope spans its fixture, from constructor to destructor. What SetUpTestSuite or an
// Environment allocates belongs to the process, and is a leak only if it is live at exit.
class Listener : public testing::EmptyTestEventListener {
    void OnTestStart(const testing::TestInfo &test) override {
        scope_ = devsan_scope_begin((std::string(test.test_suite_name()) + "." + test.name()).c_str());
        if (faulted_in_)
            GTEST_SKIP() << "devsan: a fault in " << faulted_in_->name() << " ended the GPU context";
    }

    // Listeners end in reverse order, so the printers that came first see this failure.
    void OnTestEnd(const testing::TestInfo &test) override {
        // ASSERT and GTEST_SKIP return early, past the test's frees.
        if (test.result()->HasFatalFailure() || test.result()->Skipped())
            devsan_scope_hand_over(scope_, 0);
        if (devsan_scope_end(scope_) == 0)
            return;
        const std::string report = devsan_scope_report();
        ADD_FAILURE_AT(test.file(), test.line()) << report;
        if (report.find("\nthe device faulted") != report.npos)
            faulted_in_ = &test;
    }

    uint64_t scope_ = 0;
    const testing::TestInfo *faulted_in_ = nullptr;
};

// The XML and JSON printers are only added by InitGoogleTest, but write after the last test.
inline bool install_listener() {
    static const bool once = (testing::UnitTest::GetInstance()->listeners().Append(new Listener), true);
    return once;
}

static const bool listener_installed = install_listener();

}  // namespace internal
}  // namespace devsan

#endif
