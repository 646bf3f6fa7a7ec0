//! HIP and its clients.
