//! Stored reports.
