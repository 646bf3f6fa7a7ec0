//! Blocks in the order of their arrival, of which any can be taken out in constant time.

use std::collections::VecDeque;

use hashbrown::HashMap;

use crate::BufferRef;

/// Counts arrivals.
type Turn = u64;

pub(super) struct Queue<T> {
    members: HashMap<BufferRef, (Turn, T)>,
    /// It may still name blocks that were taken out, or that have a later turn now.
    order: VecDeque<(BufferRef, Turn)>,
    turns: Turn,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            members: HashMap::new(),
            order: VecDeque::new(),
            turns: 0,
        }
    }
}

impl<T> Queue<T> {
    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn get(&self, buffer: BufferRef) -> Option<&T> {
        self.members.get(&buffer).map(|(_, value)| value)
    }

    /// Makes a block the newest, whether or not it is here already.
    pub fn set(&mut self, buffer: BufferRef, value: T) {
        if self.order.len() > 2 * self.members.len() + 64 {
            let members = &self.members;
            self.order.retain(|&arrival| is_current(members, arrival));
        }
        self.turns += 1;
        self.members.insert(buffer, (self.turns, value));
        self.order.push_back((buffer, self.turns));
    }

    pub fn remove(&mut self, buffer: BufferRef) -> Option<T> {
        self.members.remove(&buffer).map(|(_, value)| value)
    }

    pub fn oldest(&mut self) -> Option<BufferRef> {
        let is_stale = |arrival: &mut _| !is_current(&self.members, *arrival);
        while self.order.pop_front_if(is_stale).is_some() {}
        self.order.front().map(|&(buffer, _)| buffer)
    }

    /// Makes the oldest block the newest, and returns it.
    pub fn rotate(&mut self) -> Option<BufferRef> {
        self.oldest().inspect(|_| self.order.rotate_left(1))
    }
}

fn is_current<T>(
    members: &HashMap<BufferRef, (Turn, T)>,
    (buffer, turn): (BufferRef, Turn),
) -> bool {
    members.get(&buffer).is_some_and(|member| member.0 == turn)
}
