//! Test runners.
