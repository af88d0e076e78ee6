//! Rendering a long chat once for each answer without rendering all of it each time.
//!
//! Most templates write the middle turns of a chat the same whatever follows. A window is a run of
//! prompts that are rendered without those turns, whose text is then put back. It is used only if
//! that gives the whole chat's text at both of its ends.

use std::ops::Range;

use super::message::Role;

/// The turns that a window serves.
const LIFE: usize = 128;
/// The turns that are kept at each end, at least.
const KEPT: usize = 6;

pub(super) struct Window {
    /// The numbers of turns that it serves.
    pub(super) counts: Range<usize>,
    /// The turns that are left out.
    pub(super) middle: Range<usize>,
    /// The text before the middle, and the middle's own.
    before: String,
    text: String,
}

impl Window {
    /// A window from `count` turns on. `render(count, left_out)` is the text of the first `count`
    /// turns, less some.
    pub(super) fn new(
        roles: &[Role],
        count: usize,
        render: impl Fn(usize, &Range<usize>) -> Option<String>,
    ) -> Option<Self> {
        if count < LIFE / 2 || count > roles.len() {
            return None;
        }
        // The middle starts and ends at a user's turn, so the rest still alternates.
        let is_user = |&index: &usize| roles[index] == Role::User;
        let start = (KEPT..count).find(is_user)?;
        let middle = start..(start..count - KEPT).rfind(is_user)?;
        let none = 0..0;

        let whole = render(count, &none)?;
        let short = render(count, &middle)?;
        let shared_end = short.bytes().rev().zip(whole.bytes().rev());
        let shared_end = shared_end.take_while(|(a, b)| a == b).count();
        let (before, after) = short.split_at(short.ceil_char_boundary(short.len() - shared_end));
        let last = roles.len().min(count + LIFE);
        let window = Self {
            counts: count..last + 1,
            text: whole.strip_prefix(before)?.strip_suffix(after)?.to_owned(),
            before: before.to_owned(),
            middle,
        };
        let restored = window.restore(&render(last, &window.middle)?)?;
        (restored == render(last, &none)?).then_some(window)
    }

    /// The whole text, from that of a rendering without the middle.
    pub(super) fn restore(&self, short: &str) -> Option<String> {
        let after = short.strip_prefix(&self.before)?;
        Some([&self.before, &self.text, after].concat())
    }
}
