//! Where the processes of one run send their records: files in a folder, and a queue.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use super::{cannot, report};
use crate::embed;
use devsan_common::report::merge::{Merged, Merger};
use devsan_common::report::queue::{Address, Queue};
use devsan_common::report::record::unique_name;

/// A folder that only this user can enter. It goes when this is dropped.
pub(super) struct TemporaryFolder(pub PathBuf);

impl TemporaryFolder {
    pub fn new() -> io::Result<Self> {
        let create = |parent: PathBuf| {
            let folder =
                std::path::absolute(parent.join(format!("devsan-{}", unique_name()))).ok()?;
            DirBuilder::new().mode(0o700).create(&folder).ok()?;
            Some(Self(folder))
        };
        let created = embed::temporary_folders().into_iter().find_map(create);
        created.ok_or_else(|| io::Error::other("no temporary folder can be written to; set TMPDIR"))
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

pub(super) struct Inbox {
    folder: PathBuf,
    temporary: Option<TemporaryFolder>,
    /// Begins each file's name, as the folder may hold other runs too.
    name: String,
    /// A sandbox may allow none.
    queue: Option<Queue>,
    merger: Mutex<Merger>,
}

impl Inbox {
    pub fn new(report_dir: Option<&Path>) -> io::Result<Self> {
        let name = format!("devsan-{}", unique_name());
        let (folder, temporary) = match report_dir {
            Some(folder) => {
                // Better to fail now than after an hour of tests.
                let trial = folder.join(&name);
                fs::create_dir_all(folder)
                    .and_then(|()| File::create_new(&trial))
                    .and_then(|_| fs::remove_file(&trial))
                    .map_err(cannot("write to", folder))?;
                (folder.into(), None)
            }
            None => TemporaryFolder::new().map(|made| (made.0.clone(), Some(made)))?,
        };
        let queue = Address::of(name.as_ref()).and_then(|address| Queue::create(address).ok());
        Ok(Self {
            folder,
            temporary,
            name,
            queue,
            merger: Mutex::default(),
        })
    }

    /// What processes append their own file names to.
    pub fn prefix(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    fn merger(&self) -> MutexGuard<'_, Merger> {
        self.merger.lock().expect("the merger does not panic")
    }

    /// Takes in what is sent until `run` returns. The thread for that has the caller's signal mask.
    pub fn listen<T>(&self, run: impl FnOnce() -> T) -> T {
        let Some(queue) = &self.queue else {
            return run();
        };
        // A record that is too new to read is in its file too, where that is an error.
        let deliver = |line: &[u8]| _ = self.merger().read("the queue", line);
        std::thread::scope(|scope| {
            let receiver = scope.spawn(|| queue.receive(deliver));
            let result = run();
            while queue.finish().is_err() && !receiver.is_finished() {}
            result
        })
    }

    /// The ids of the processes that have sent something, but not their end.
    pub fn unfinished(&self) -> Vec<u32> {
        self.merger()
            .unfinished()
            .map(|process| process.pid)
            .collect()
    }

    /// Adds the files, which are all that there is from other hosts.
    pub fn gather(self) -> io::Result<Merged> {
        let (mut merger, has_queue) = (std::mem::take(&mut *self.merger()), self.queue.is_some());
        drop(self.queue);
        let entries = report::list(&self.folder).unwrap_or_else(|why| {
            // The program has cleaned up too well.
            if !has_queue || self.temporary.is_none() {
                merger.skip(&self.folder.display().to_string(), why);
            }
            Vec::new()
        });
        let has_queue_ended = |entry: fs::DirEntry| {
            let name = entry.file_name();
            let rest = name.to_str()?.strip_prefix(&self.name)?;
            let has_ended = match rest {
                ".unchecked.jsonl" => has_queue.then_some(false),
                _ => rest
                    .rsplit('.')
                    .nth(1)
                    .and_then(|token| Some(merger.run(token)?.ended)),
            };
            Some((entry.path(), has_ended))
        };
        for (path, has_ended) in entries
            .into_iter()
            .filter_map(has_queue_ended)
            .collect::<Vec<_>>()
        {
            match has_ended {
                Some(true) => {}
                Some(false) => merger.read_copy(&path)?,
                None => merger.read_file(&path)?,
            }
        }
        Ok(merger.finish())
    }
}
