//! Beside other tools.
