//! Which keys stand at their far positions, and the rotations that move them.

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
pub(in crate::nn::attention) struct RerotatedKeys {
    /// Rows past the end have none.
    rows: Vec<Grouped>,
}

/// A rotation of some keys of every row.
#[derive(Clone)]
pub(super) struct KeyRotation {
    pub(super) keys: Range<usize>,
    pub(super) angles: Angles,
}

impl RerotatedKeys {
    pub(in crate::nn::attention) fn is_empty(&self) -> bool {
        self.rows.iter().all(|row| row.keys.is_empty())
    }

    /// Follows a cache that keeps its first `len` tokens.
    pub(in crate::nn::attention) fn truncate(&mut self, len: usize) {
        for row in &mut self.rows {
            row.keys = row.keys.start.min(len)..row.keys.end.min(len);
        }
    }

    /// Follows a cache whose row `i` becomes a copy of its row `rows[i]`.
    pub(in crate::nn::attention) fn select_rows(&mut self, rows: &[usize]) {
        self.rows = rows.iter().map(|&row| self.row(row)).collect();
    }

    pub(super) fn row(&self, row: usize) -> Grouped {
        self.rows.get(row).cloned().unwrap_or_default()
    }

    /// Becomes `wanted`, and returns the rotation that takes the keys there, if they must move.
    /// `length` chooses `rope`'s frequencies.
    pub(super) fn move_to(
        &mut self,
        wanted: Vec<Grouped>,
        rope: &RotaryEncoding,
        length: usize,
    ) -> Option<KeyRotation> {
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
        Some(KeyRotation {
            angles: rope.shifts(&shifts, keys.len(), length),
            keys,
        })
    }
}
