//! A map from buffers that needs no hashing, for what is looked up at every allocation and free.

use crate::BufferRef;

/// A value may be displaced by that of a later buffer, once its own has no record any more.
pub struct ByBuffer<T>(Vec<Option<(u32, T)>>);

impl<T> Default for ByBuffer<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> ByBuffer<T> {
    pub fn get(&self, buffer: BufferRef) -> Option<&T> {
        let (generation, value) = self.0.get(buffer.entry as usize)?.as_ref()?;
        (*generation == buffer.generation).then_some(value)
    }

    pub fn get_mut(&mut self, buffer: BufferRef) -> Option<&mut T> {
        let (generation, value) = self.0.get_mut(buffer.entry as usize)?.as_mut()?;
        (*generation == buffer.generation).then_some(value)
    }

    /// Returns the value that this replaces or displaces.
    pub fn insert(&mut self, buffer: BufferRef, value: T) -> Option<T> {
        let entry = buffer.entry as usize;
        if entry >= self.0.len() {
            self.0.resize_with(entry + 1, || None);
        }
        self.0[entry]
            .replace((buffer.generation, value))
            .map(|it| it.1)
    }

    pub fn remove(&mut self, buffer: BufferRef) -> Option<T> {
        let cell = self.0.get_mut(buffer.entry as usize)?;
        cell.take_if(|it| it.0 == buffer.generation).map(|it| it.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (BufferRef, &T)> {
        self.0.iter().zip(0..).filter_map(|(cell, entry)| {
            let &(generation, ref value) = cell.as_ref()?;
            Some((BufferRef { entry, generation }, value))
        })
    }
}
