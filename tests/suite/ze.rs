//! Level Zero and its clients.
