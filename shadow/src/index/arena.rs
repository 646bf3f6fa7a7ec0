//! An array that grows without moving, so that readers need no lock.

use std::sync::OnceLock;

const CHUNK: usize = 4096;
const CHUNKS: usize = 4096;

pub struct Arena<T> {
    /// Most programs need no more, and reach it with one load less.
    first: Box<[T; CHUNK]>,
    /// By the number of the chunk, so the first of these stays empty.
    chunks: Box<[OnceLock<Box<[T; CHUNK]>>; CHUNKS]>,
}

pub const CAPACITY: u32 = (CHUNK * CHUNKS) as u32;

/// Built on the heap: a hook may be running on a small stack.
fn boxed<T: Default, const N: usize>() -> Box<[T; N]> {
    let items: Box<[T]> = std::iter::repeat_with(T::default).take(N).collect();
    items
        .try_into()
        .unwrap_or_else(|_| unreachable!("there are N items"))
}

impl<T: Default> Default for Arena<T> {
    fn default() -> Self {
        Self {
            first: boxed(),
            chunks: boxed(),
        }
    }
}

impl<T: Default> Arena<T> {
    /// For readers, whose index may be stale.
    #[inline]
    pub fn get(&self, index: u32) -> Option<&T> {
        let index = index as usize;
        let later = || Some(&self.chunks[index / CHUNK % CHUNKS].get()?[index % CHUNK]);
        self.first.get(index).or_else(later)
    }

    /// For the writer.
    pub fn at(&self, index: u32) -> &T {
        let index = index as usize;
        let later = || &self.chunks[index / CHUNK].get_or_init(boxed)[index % CHUNK];
        self.first.get(index).unwrap_or_else(later)
    }
}
