//! The checked launches in regular lists. Each run binds them anew, as buffers come and go and arguments are changed.

use std::sync::Arc;

use devsan_shadow::Site;

use super::kernel::Given;
use super::memory::Slot;
use crate::checker::{Call, CheckedLaunch};
use crate::process::checker;
use crate::runtime::ze::abi::{self, Desc, Grid, Handle, NewArgument, NewGrid, NewGroup, Tagged};
use crate::runtime::ze::objects::{self, Kind};
use crate::sys::{In, Lock, Map, map};

/// What the program has said of the next command of a list.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Next {
    #[default]
    Fixed,
    /// With the number that changes go by.
    Mutable(u64),
    /// Even its kernel may change.
    Exchangeable,
}

#[derive(Clone)]
struct Recorded {
    command: Next,
    /// `None` once it is not known. The twin still runs, but its records are not read.
    given: Option<Given>,
    /// A copy of the list has the same.
    slot: Arc<Slot>,
    site: Site,
}

#[derive(Clone, Default)]
struct List {
    launches: Vec<Recorded>,
    unchecked: u64,
    next: Next,
}

/// Shared, so that a run can be prepared with the lock released.
static LISTS: Lock<Map<Handle, Arc<List>>> = Lock::new(map());

fn change<T>(list: Handle, change: impl FnOnce(&mut List) -> T) -> T {
    change(Arc::make_mut(LISTS.lock().entry(list).or_default()))
}

pub fn expect(list: Handle, next: Next) {
    change(list, |list| list.next = next);
}

pub(super) fn take_next(list: Handle) -> Next {
    let mut lists = LISTS.lock();
    let list = lists.get_mut(&list).filter(|list| list.next != Next::Fixed);
    list.map_or(Next::Fixed, |list| {
        std::mem::take(&mut Arc::make_mut(list).next)
    })
}

pub(super) fn add(call: &Call, list: Handle, command: Next, given: Given, slot: Slot) {
    let recorded = Recorded {
        command,
        given: Some(given),
        slot: Arc::new(slot),
        site: call.site(),
    };
    change(list, |list| list.launches.push(recorded));
}

pub(super) fn count_unchecked(list: Handle) {
    checker().allow_unknown_addresses();
    match objects::list(list).map(|list| list.kind) {
        Some(Kind::Regular) => change(list, |list| list.unchecked += 1),
        _ => checker().count_launches(0, 1),
    }
}

pub fn copy(original: Handle, copy: Handle) {
    let mut lists = LISTS.lock();
    let contents = lists.get(&original).cloned();
    lists.extend(contents.map(|contents| (copy, contents)));
}

pub fn forget(list: Handle) {
    let _contents = LISTS.lock().remove(&list);
}

/// The driver has been given a chain of changes. Unless it `has_taken` them, nobody knows which it has made.
pub fn update(list: Handle, desc: Desc<()>, has_taken: bool) {
    change(list, |List { launches, .. }| {
        for launch in launches
            .iter_mut()
            .filter(|launch| launch.command != Next::Fixed)
        {
            launch
                .given
                .take_if(|_| !has_taken || Arc::strong_count(&launch.slot) > 1);
        }
        if launches.iter().all(|launch| launch.given.is_none()) {
            return;
        }
        let mut edit = |command, edit: &dyn Fn(&mut Given)| {
            let launch = launches
                .iter_mut()
                .find(|launch| launch.command == Next::Mutable(command));
            launch.and_then(|launch| launch.given.as_mut()).map(edit);
        };
        for (stype, link) in desc.extensions().filter(|_| has_taken) {
            // SAFETY: each link has the fields of its type, and the driver has just read what they point to.
            unsafe {
                match stype {
                    abi::NEW_ARGUMENT
                        if let Some(new) = link.cast::<Tagged<NewArgument>>().fields() =>
                    {
                        let value = In::from_raw(new.value as *const u8).array(new.size);
                        edit(new.command, &|given| {
                            given.settings.set(new.index as usize, new.size, value)
                        });
                    }
                    abi::NEW_GRID if let Some(new) = link.cast::<Tagged<NewGrid>>().fields() => {
                        let grid = In::from_raw(new.grid as *const Grid).get();
                        edit(new.command, &|given| {
                            given.grid = grid.map_or(given.grid, Grid::sides)
                        });
                    }
                    abi::NEW_GROUP if let Some(new) = link.cast::<Tagged<NewGroup>>().fields() => {
                        edit(new.command, &|given| {
                            given.settings.group = Some([new.x, new.y, new.z])
                        });
                    }
                    _ => {}
                }
            }
        }
    });
}

/// Must come before these lists are submitted. An earlier run that is still pending gets the new tables too.
pub fn prepare(call: &Call, lists: &[Handle]) -> Option<Arc<[CheckedLaunch]>> {
    let lists = Vec::from_iter(
        lists
            .iter()
            .filter_map(|list| LISTS.lock().get(list).cloned()),
    );
    let bind = |Recorded {
                    given, slot, site, ..
                }: &Recorded| {
        let (mut launch, table) = given.as_ref()?.bind(call)?;
        slot.write(&table);
        launch.site = Some(*site);
        Some(launch)
    };
    let launches = Vec::from_iter(
        lists
            .iter()
            .flat_map(|list| &list.launches)
            .filter_map(bind),
    );
    let all: u64 = lists
        .iter()
        .map(|list| list.launches.len() as u64 + list.unchecked)
        .sum();
    checker().count_launches(launches.len() as u64, all - launches.len() as u64);
    (!launches.is_empty()).then(|| launches.into())
}
