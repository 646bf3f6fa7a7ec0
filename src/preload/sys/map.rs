//! A hash map that can be a static.

pub type Map<K, V> = hashbrown::HashMap<K, V, foldhash::fast::FixedState>;

pub const fn map<K, V>() -> Map<K, V> {
    Map::with_hasher(foldhash::fast::FixedState::with_seed(0))
}
