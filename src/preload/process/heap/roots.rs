//! The search for pointers to leaked buffers: from the program's globals, stacks and thread-locals,
//! through its live blocks. What devsan and the runtimes keep for themselves is left out.

use devsan_shadow::heap::{Blocks, Maker, Marking};
use devsan_shadow::{PAGE, Span};

use super::pause::Pause;
use super::threads::{self, Roots};
use super::trace;
use crate::report::sink;
use crate::stack::{Module, module_at};
use crate::sys::library::each_module;
use crate::sys::{self, Sparse, linkage};

/// How the names of the runtimes and their drivers start, and those of devsan and its simulators.
const BOOKKEEPERS: [&str; 7] = [
    "libze_",
    "libhsa-runtime",
    "libhsakmt",
    "libamdhip64",
    "libcuda.so",
    "libigdgmm",
    "libdevsan",
];

fn is_bookkeeper(module: &Module) -> bool {
    let name = module.file_name();
    module.is_devsan() || BOOKKEEPERS.iter().any(|start| name.starts_with(start))
}

/// How often the other threads are stopped for a search, if they will not stay stopped.
const ATTEMPTS: usize = 3;

/// Whether the program points to each of `buffers`.
pub(super) fn search(blocks: &Blocks<Sparse>, buffers: &[Span], readable: &[Span]) -> Vec<bool> {
    let mut own = threads::own();
    own.spans.extend(variables());
    let mut search = Search::new(blocks, buffers, readable);
    search.follow(own.clone());
    let others = threads::others();
    if !search.marking.has_reached_all() {
        // A signal ends a thread's sleep, so it is kept for when there is a leak to report without it.
        threads::each_asleep(&others, |roots| search.follow(roots));
    }
    let mut reached = vec![false; buffers.len()];
    search.note(buffers, &mut reached);
    if others.is_empty() || !reached.contains(&false) {
        return reached;
    }
    // A thread that runs on may move a pointer from where the search has yet to go to where it has been.
    let found = buffers
        .iter()
        .filter(|&&buffer| search.marking.has_reached(buffer));
    own.registers.extend(found.map(|buffer| buffer.start));
    drop(search);
    let mut while_paused = || {
        let (pause, mut all) = (Pause::begin(), vec![own.clone()]);
        let has_all = threads::each_stopped(&pause, |roots| all.push(roots));
        let mut search = Search::new(blocks, buffers, readable);
        all.into_iter().for_each(|roots| search.follow(roots));
        search.note(buffers, &mut reached);
        (pause.has_held() || !reached.contains(&false)).then_some(has_all)
    };
    match (0..ATTEMPTS).find_map(|_| sys::without_malloc(&mut while_paused)) {
        None => {
            sink::warn(
                "the other threads could not be kept stopped, so some leaks are not told from caches",
            );
            reached.fill(true);
        }
        Some(false) if reached.contains(&false) => sink::warn(
            "a thread neither answers SIGURG nor sleeps, so its registers are not searched; a leak \
             that only they point to is called lost",
        ),
        Some(_) => {}
    }
    reached
}

/// The globals of the program's modules, and this thread's variables in them.
fn variables() -> Vec<Span> {
    let mut all = Vec::new();
    each_module(|_, info| {
        let headers = linkage::headers(info).iter();
        let spans = headers.filter_map(|header| {
            let start = match header.p_type {
                libc::PT_LOAD if header.p_flags & libc::PF_W != 0 => {
                    info.dlpi_addr + header.p_vaddr
                }
                libc::PT_TLS if !info.dlpi_tls_data.is_null() => info.dlpi_tls_data as u64,
                _ => return None,
            };
            Some(Span::new(start, header.p_memsz))
        });
        all.push((info.dlpi_phdr.addr(), spans.collect::<Vec<_>>()));
        true
    });
    all.retain(|&(inside, _)| !module_at(inside).is_some_and(is_bookkeeper));
    all.into_iter().flat_map(|(_, spans)| spans).collect()
}

struct Search {
    marking: Marking,
    /// A copy of the memory that starts at `window_start`. Neighbours share one system call.
    window: Vec<u64>,
    window_start: u64,
}

impl Search {
    /// The most bytes that are read at once.
    const WINDOW: u64 = 16 * PAGE;

    fn new(blocks: &Blocks<Sparse>, buffers: &[Span], readable: &[Span]) -> Self {
        // Without `malloc`, a list that grew would leave all its earlier sizes behind.
        let mut count = 0;
        blocks.each_live(|_| count += 1);
        let (mut live, mut verdicts) = (Vec::with_capacity(count + count / 16), sys::map());
        blocks.each_live(|block| {
            // A runtime also allocates in its own threads, and in calls that have no hook.
            let judge = || trace::module(block.allocated).is_some_and(is_bookkeeper);
            let is_theirs = *verdicts.entry(block.allocated.0).or_insert_with(judge);
            let maker = if is_theirs {
                Maker::Runtime
            } else {
                block.maker
            };
            live.push((block.span, maker));
        });
        Self {
            marking: Marking::new(live, buffers, readable),
            window: Vec::new(),
            window_start: 0,
        }
    }

    fn note(&self, buffers: &[Span], reached: &mut [bool]) {
        for (&buffer, is_reached) in buffers.iter().zip(reached) {
            *is_reached |= self.marking.has_reached(buffer);
        }
    }

    fn follow(&mut self, roots: Roots) {
        let Roots {
            registers,
            spans,
            routine,
        } = roots;
        // The stack of a runtime's own thread is full of the work that it has done.
        if routine
            .and_then(|routine| module_at(routine as usize))
            .is_some_and(is_bookkeeper)
        {
            return;
        }
        self.window.clear();
        registers
            .into_iter()
            .for_each(|word| self.marking.visit(word));
        let mut unread = [spans, self.marking.unread()].concat();
        while !unread.is_empty() {
            unread.into_iter().for_each(|span| self.read(span));
            unread = self.marking.unread();
        }
    }

    fn read(&mut self, span: Span) {
        let (mut at, end) = (span.start.next_multiple_of(8), span.end() as u64 / 8 * 8);
        while at < end {
            if !Span::new(self.window_start, 8 * self.window.len() as u64).contains(at) {
                // Whole pages, since a list that grew at its head leads backwards through them.
                self.window_start = at / PAGE * PAGE;
                let len = (end - self.window_start)
                    .min(Self::WINDOW)
                    .next_multiple_of(PAGE);
                self.window.resize(len as usize / 8, 0);
                let read = sys::peek(self.window_start, &mut self.window);
                self.window.truncate(read);
            }
            let words = self
                .window
                .get((at - self.window_start) as usize / 8..)
                .unwrap_or_default();
            let words = &words[..words.len().min((end - at) as usize / 8)];
            words.iter().for_each(|&word| self.marking.visit(word));
            at = match words.len() as u64 {
                0 => (at + 1).next_multiple_of(PAGE),
                count => at + 8 * count,
            };
        }
    }
}
