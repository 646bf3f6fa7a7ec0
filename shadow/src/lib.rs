//! The shadow map.
