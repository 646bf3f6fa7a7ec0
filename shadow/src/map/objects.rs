//! Memory that has a handle and no address, such as an image. All that it can do wrong is leak.

use crate::{Buffer, Change, Described, DeviceId, Id, Owner, Shadow};

impl Shadow {
    pub fn add_object(&mut self, handle: Id, mut record: Buffer) {
        record.forks = self.forks;
        self.drop_object(handle);
        self.book_record(&record, Change::Allocated);
        self.objects.insert(handle, record);
    }

    /// The program has taken one more reference to it.
    pub fn retain_object(&mut self, handle: Id) {
        if let Some(record) = self.objects.get_mut(&handle) {
            record.reopened = record.reopened.saturating_add(1);
        }
    }

    pub fn release_object(&mut self, handle: Id) {
        match self.objects.get_mut(&handle) {
            Some(record) if record.reopened > 0 => record.reopened -= 1,
            _ => self.drop_object(handle),
        }
    }

    fn drop_object(&mut self, handle: Id) {
        if let Some(record) = self.objects.remove(&handle) {
            self.book_record(&record, Change::Freed);
        }
    }

    pub(super) fn drop_objects_of(&mut self, devices: &[DeviceId]) {
        let ended = (self.objects).extract_if(|_, object| devices.contains(&object.device));
        for (_, record) in ended.collect::<Vec<_>>() {
            self.book_record(&record, Change::Freed);
        }
    }

    /// Those that are `chosen`, and have not been returned before.
    pub(super) fn leaked_objects(&mut self, chosen: impl Fn(&Buffer) -> bool) -> Vec<Described> {
        let is_leak = |object: &&mut Buffer| {
            object.owner != Owner::Nobody && object.forks == self.forks && chosen(object)
        };
        let disown = |record: &mut Buffer| {
            record.owner = Owner::Nobody;
            record.describe()
        };
        self.objects
            .values_mut()
            .filter(is_leak)
            .map(disown)
            .collect()
    }
}
