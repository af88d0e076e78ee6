//! An answer's text as it grows, held back wherever a stop text might be starting.

use std::ops::Range;

use crate::error::Result;
use crate::text::TextStream;

#[derive(Default)]
pub(super) struct Writer {
    stream: Option<TextStream>,
    stops: Vec<String>,
    /// With the special tokens that a stop text names, so that it can be found.
    text: String,
    /// Where those are. Nobody is shown them.
    hidden: Vec<Range<usize>>,
    /// How much of `text` has been handed out. No stop text starts before it.
    shown: usize,
}

impl Writer {
    pub(super) fn new(stream: TextStream, stops: Vec<String>) -> Self {
        Self {
            stream: Some(stream),
            stops,
            ..Self::default()
        }
    }

    /// Adds a token. Returns whether that completed a stop text.
    pub(super) fn push(&mut self, id: u32) -> Result<bool> {
        let piece = self.stream.as_mut().map(|stream| stream.push(id));
        Ok(self.add(&piece.transpose()?.unwrap_or_default()))
    }

    /// [`Writer::push`] for a token that decoding leaves out.
    pub(super) fn push_special(&mut self, spelling: &str, is_shown: bool) -> Result<bool> {
        if !is_shown && !self.stops.iter().any(|stop| stop.contains(spelling)) {
            return Ok(false);
        }
        let held = self.stream.as_mut().map(TextStream::flush).transpose()?;
        if self.add(&held.unwrap_or_default()) {
            return Ok(true);
        }
        if !is_shown {
            let start = self.text.len();
            self.hidden.push(start..start + spelling.len());
        }
        Ok(self.add(spelling))
    }

    /// Ends the text. Returns whether what was held back completed a stop text.
    pub(super) fn close(&mut self) -> Result<bool> {
        let rest = self.stream.take().map(TextStream::finish).transpose()?;
        Ok(self.add(&rest.unwrap_or_default()))
    }

    /// Adds text. Returns whether that completed a stop text.
    pub(super) fn add(&mut self, piece: &str) -> bool {
        self.text.push_str(piece);
        let fresh = &self.text[self.shown..];
        let found = self.stops.iter().filter_map(|stop| fresh.find(stop)).min();
        if let Some(at) = found {
            self.text.truncate(self.shown + at);
            self.stream = None;
        }
        found.is_some()
    }

    /// The text that has become certain since the last call.
    pub(super) fn take(&mut self) -> String {
        let fresh = &self.text[self.shown..];
        let may_stop = |&at: &usize| {
            self.stream.is_some() && self.stops.iter().any(|stop| stop.starts_with(&fresh[at..]))
        };
        let mut starts = fresh.char_indices().map(|(at, _)| at);
        let certain = starts.find(may_stop).unwrap_or(fresh.len());
        self.shown += certain;
        self.visible(self.shown - certain..self.shown)
    }

    /// All the text so far.
    pub(super) fn text(&self) -> String {
        self.visible(0..self.text.len())
    }

    fn visible(&self, Range { mut start, end }: Range<usize>) -> String {
        let mut text = String::new();
        for hidden in &self.hidden {
            text += &self.text[start..hidden.start.clamp(start, end)];
            start = hidden.end.clamp(start, end);
        }
        text + &self.text[start..end]
    }
}
