//! An answer's text as it grows, held back wherever a stop text might be starting.

use crate::error::Result;
use crate::text::TextStream;

pub(super) struct Writer<'a> {
    stream: Option<TextStream<'a>>,
    stops: Vec<String>,
    pub(super) text: String,
    /// How much of `text` has been handed out. No stop text starts before it.
    shown: usize,
}

impl<'a> Writer<'a> {
    pub(super) fn new(stream: TextStream<'a>, stops: Vec<String>) -> Self {
        Self {
            stream: Some(stream),
            stops,
            text: String::new(),
            shown: 0,
        }
    }

    /// Adds a token. Returns whether that completed a stop text.
    pub(super) fn push(&mut self, id: u32) -> Result<bool> {
        let piece = self
            .stream
            .as_mut()
            .map_or(Ok(String::new()), |stream| stream.push(id))?;
        Ok(self.add(&piece))
    }

    /// Ends the text. Returns whether what was held back completed a stop text.
    pub(super) fn close(&mut self) -> Result<bool> {
        let rest = self
            .stream
            .take()
            .map_or(Ok(String::new()), TextStream::finish)?;
        Ok(self.add(&rest))
    }

    /// Adds text. Returns whether that completed a stop text.
    pub(super) fn add(&mut self, piece: &str) -> bool {
        self.text.push_str(piece);
        let found = self
            .stops
            .iter()
            .filter_map(|stop| self.text[self.shown..].find(stop))
            .min();
        if let Some(at) = found {
            self.text.truncate(self.shown + at);
            self.stream = None;
        }
        found.is_some()
    }

    /// The text that has become certain since the last call.
    pub(super) fn take(&mut self) -> &str {
        let fresh = &self.text[self.shown..];
        let may_stop = |&at: &usize| {
            self.stream.is_some() && self.stops.iter().any(|stop| stop.starts_with(&fresh[at..]))
        };
        let certain = fresh
            .char_indices()
            .map(|(at, _)| at)
            .find(may_stop)
            .unwrap_or(fresh.len());
        self.shown += certain;
        &fresh[..certain]
    }
}
