//! Stacks, with the frames that are not the user's folded and the user's line among its neighbours.

use std::collections::HashMap;

use maud::{Markup, html};

use crate::report::fold::{self, Row};
use crate::report::record::{Finding, Frame};
use crate::report::source;
use crate::report::text::{Style, inert, location};

const CONTEXT: u32 = 2;

/// Lines of a file, with their numbers.
type Excerpt = Vec<(u32, String)>;

pub(super) struct Stacks {
    pub style: Style,
    /// By file and line, as many findings share a line.
    excerpts: HashMap<(Option<String>, Option<u32>), Excerpt>,
}

impl Stacks {
    pub fn new(style: Style) -> Self {
        let excerpts = HashMap::new();
        Self { style, excerpts }
    }

    pub fn show(&mut self, frames: &[Frame]) -> Markup {
        self.show_rows(self.style.rows(frames), frames)
    }

    pub fn show_in(&mut self, finding: &Finding, frames: &[Frame]) -> Markup {
        self.show_rows(self.style.rows_in(finding, frames), frames)
    }

    fn show_rows(&mut self, rows: Vec<Row>, frames: &[Frame]) -> Markup {
        let site = frames.iter().position(Frame::is_own);
        html! {
            div.stack {
                @for row in rows {
                    @match row {
                        Row::Frame(index) => {
                            (self.frame(index, &frames[index]))
                            @if site == Some(index) { (self.excerpt(&frames[index])) }
                        }
                        Row::Folded(run) => details.foreign {
                            summary {
                                (run.len()) " frames in " (inert(&fold::places(&frames[run.clone()])))
                            }
                            @for index in run { (self.frame(index, &frames[index])) }
                        }
                    }
                }
            }
        }
    }

    fn frame(&self, index: usize, frame: &Frame) -> Markup {
        let function = self.style.name(frame.function.as_deref().unwrap_or("?"));
        html! {
            div.foreign[!frame.is_own()] {
                "#" (index) " " b { (inert(&function)) } " " (inert(&location(frame).to_string()))
            }
        }
    }

    fn excerpt(&mut self, frame: &Frame) -> Markup {
        let known = self.excerpts.entry((frame.file.clone(), frame.line));
        let read = known.or_insert_with(|| source::excerpt(frame, CONTEXT));
        let is_site = |number: u32| frame.line == Some(number);
        // The file may have changed since the run, or be on another machine.
        let stored = frame.line.zip(frame.source.clone()).filter(|(_, stored)| {
            !(read.iter()).any(|(number, text)| is_site(*number) && text.trim_start() == stored)
        });
        let lines = stored.as_ref().map_or(&read[..], std::slice::from_ref);
        html! {
            @if !lines.is_empty() {
                pre.source {
                    @for (number, text) in lines {
                        span.here[is_site(*number)] data-line=(number) { (inert(text)) "\n" }
                    }
                }
            }
        }
    }
}
