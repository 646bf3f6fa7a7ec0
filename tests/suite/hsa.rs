//! HSA and its clients.
