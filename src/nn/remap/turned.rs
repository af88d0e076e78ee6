//! Which keys stand at their far positions, and the turns that change that.

use std::ops::Range;

use crate::ops::Angles;
use crate::rope::RotaryEncoding;

/// Keys of one row that stand in groups. They start where their segment does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Grouped {
    pub(super) keys: Range<usize>,
    pub(super) group: usize,
}

impl Grouped {
    /// How far `key` stands from its true position.
    fn shift(&self, key: usize) -> isize {
        if !self.keys.contains(&key) {
            return 0;
        }
        let position = key - self.keys.start;
        (position / self.group) as isize - position as isize
    }

    /// The keys that may stand elsewhere in `other`, as two runs.
    fn differences(&self, other: &Self) -> [Range<usize>; 2] {
        let Range { start, end } = self.keys;
        if start == other.keys.start && self.group == other.group {
            [end..other.keys.end, other.keys.end..end]
        } else {
            [start..end, other.keys.clone()]
        }
    }
}

/// For each row of a batch, the keys that do not stand at their true positions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::nn) struct TurnedKeys {
    /// Rows past the end have none.
    rows: Vec<Grouped>,
}

/// A rotation of some keys of every row.
#[derive(Clone)]
pub(super) struct KeyTurn {
    pub(super) keys: Range<usize>,
    pub(super) angles: Angles,
}

impl TurnedKeys {
    pub(in crate::nn) fn is_empty(&self) -> bool {
        self.rows.iter().all(|row| row.keys.is_empty())
    }

    /// Follows a cache that keeps its first `len` tokens.
    pub(in crate::nn) fn truncate(&mut self, len: usize) {
        for row in &mut self.rows {
            row.keys = row.keys.start.min(len)..row.keys.end.min(len);
        }
    }

    pub(super) fn row(&self, row: usize) -> Grouped {
        self.rows.get(row).cloned().unwrap_or_default()
    }

    /// Becomes `wanted`, and returns the turn that takes the keys there, if they must move.
    /// `length` chooses `rope`'s frequencies.
    pub(super) fn move_to(
        &mut self,
        wanted: Vec<Grouped>,
        rope: &RotaryEncoding,
        length: usize,
    ) -> Option<KeyTurn> {
        let before = std::mem::replace(self, Self { rows: wanted });
        let rows = self.rows.iter().enumerate();
        let keys = rows
            .flat_map(|(row, now)| now.differences(&before.row(row)))
            .filter(|keys| !keys.is_empty())
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;

        let mut shifts = Vec::new();
        for (row, now) in self.rows.iter().enumerate() {
            let before = before.row(row);
            shifts.extend(keys.clone().map(|key| now.shift(key) - before.shift(key)));
        }
        Some(KeyTurn {
            angles: rope.shifts(&shifts, keys.len(), length),
            keys,
        })
    }
}
