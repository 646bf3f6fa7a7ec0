//! An account agrees with a model that writes everything down at every change.

use devsan_shadow::{Account, Change, Site, StackId};
use proptest::prelude::*;

const SITES: usize = 5;

proptest! {
    #[test]
    fn it_knows_who_held_what_at_the_peak_and_earlier(
        steps in prop::collection::vec((0..SITES, 1..100_u64, any::<bool>(), 0..40_u64), 1..1500),
        idle in 0..100_000_u64,
    ) {
        let (mut account, mut time) = (Account::default(), 0);
        let mut live = [const { Vec::new() }; SITES];
        let mut history = vec![(0, [0; SITES])];
        for (index, size, frees, pause) in steps {
            time += pause;
            let change = match frees.then(|| live[index].pop()).flatten() {
                Some(size) => Change::Freed(size),
                None => Change::Allocated(*live[index].push_mut(size)),
            };
            let site = Site { call: &"", stack: StackId(index as u32), thread: 0 };
            account.book(site, change, time);
            history.push((time, live.each_ref().map(|sizes| sizes.iter().sum::<u64>())));
        }
        let statement = account.statement(time + idle);
        let total = |held: &[u64; SITES]| held.iter().sum::<u64>();
        let (peak_time, at_peak) = history.iter().rev().max_by_key(|moment| total(&moment.1)).unwrap();
        let earlier = history.iter().rfind(|moment| moment.0 < statement.earlier_time).unwrap_or(&history[0]).1;
        let now = history.last().unwrap().1;
        prop_assert_eq!((statement.peak.bytes, statement.peak_time), (total(at_peak), *peak_time));
        for holder in &statement.holders {
            let index = holder.stack.0 as usize;
            prop_assert_eq!(
                [holder.held.bytes, holder.at_peak.bytes, holder.earlier.bytes],
                [now[index], at_peak[index], earlier[index]]
            );
        }
        let timeline = &statement.timeline;
        prop_assert!(timeline.len() <= 512 && timeline.is_sorted_by_key(|point| point.time));
        prop_assert_eq!(timeline.iter().map(|point| point.most).max(), Some(total(at_peak)));
        prop_assert_eq!(timeline.last().unwrap().last, total(&now));
    }
}
