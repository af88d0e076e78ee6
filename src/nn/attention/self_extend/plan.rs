//! What one pass attends to under self-extend. It is worked out once, and layers share it.

use std::ops::Range;

use burn::tensor::{Device, Tensor};

use super::rerotated::{Grouped, KeyRotation, RerotatedKeys};
use crate::ops::{self, Angles, Visible};
use crate::rope::{RotaryEncoding, SINKS, SelfExtend};

pub(in crate::nn::attention) struct SelfExtendPlan {
    /// Rotates keys back that are near again, as after a cache was truncated.
    pub(super) restore: Option<KeyRotation>,
    /// The keys that each query sees at their true distance.
    pub(super) near: Visible,
    /// All the queries, in order. There are none if no query has far keys.
    pub(super) runs: Vec<Run>,
    /// How the keys stand after the pass.
    pub(in crate::nn::attention) rerotated: RerotatedKeys,
}

/// Neighbouring queries over which no row's `G` changes.
pub(super) struct Run {
    pub(super) queries: Range<usize>,
    /// Nothing if all are inside the trained length.
    pub(super) far: Option<Far>,
}

pub(super) struct Far {
    pub(super) key_rotation: Option<KeyRotation>,
    /// Takes the queries to their far positions.
    pub(super) query_rotation: Angles,
    pub(super) parts: Vec<FarPart>,
}

/// Far keys whose scores are sharpened and lowered alike.
pub(super) struct FarPart {
    pub(super) visible: Visible,
    pub(super) sharpness: f32,
    /// What is added to the scores, `[batch, queries, 1, 1]`.
    pub(super) offsets: Tensor<4>,
}

/// One query of one row.
struct Query {
    /// The keys that it sees. The last is its own.
    seen: Range<usize>,
    /// The first key of its segment.
    origin: usize,
    /// Its `G`, if it has far keys.
    group: Option<usize>,
}

impl Query {
    fn position(&self) -> usize {
        self.seen.end - 1 - self.origin
    }

    /// The queries of a row that agree in this can share their far keys.
    fn grouping(&self) -> Option<(usize, usize)> {
        self.group.map(|group| (self.origin, group))
    }
}

/// The queries of a pass, under one rule.
struct Planner<'a> {
    rule: SelfExtend,
    rope: &'a RotaryEncoding,
    device: &'a Device,
    /// `[batch][seq]`.
    rows: Vec<Vec<Query>>,
    rerotated: RerotatedKeys,
}

impl SelfExtendPlan {
    /// `visible` is what the layer's queries see, and `segments` what they would with no window.
    /// Nothing comes back if plain attention serves.
    pub(in crate::nn::attention) fn new(
        rule: Option<SelfExtend>,
        rope: &RotaryEncoding,
        [visible, segments]: [&Visible; 2],
        rerotated: &RerotatedKeys,
        device: &Device,
    ) -> Option<Self> {
        // A cache may come from a layer with a rule, and still need its keys rerotated back. Having no
        // rule is having one that never starts.
        let rule = rule.unwrap_or(SelfExtend::for_length(usize::MAX));
        let is_beyond = |seen: &Range<usize>| seen.len() > rule.trained_length;
        let any_beyond = visible.ranges().iter().any(is_beyond);
        if !any_beyond && rerotated.is_empty() {
            return None;
        }
        let mut rows = Vec::new();
        for (row, segments) in visible.rows().zip(segments.rows()) {
            let queries = row.iter().zip(segments).map(|(seen, segment)| Query {
                seen: seen.clone(),
                origin: segment.start,
                group: rule.group(segment.len() - 1).filter(|_| is_beyond(seen)),
            });
            rows.push(queries.collect());
        }
        let mut planner = Planner {
            rule,
            rope,
            device,
            rows,
            rerotated: rerotated.clone(),
        };
        let restore = planner.restore();
        let mut runs = Vec::new();
        if any_beyond {
            for queries in planner.runs() {
                let far = planner.far(&queries);
                runs.push(Run { queries, far });
            }
        }
        Some(Self {
            restore,
            near: planner.near(),
            runs,
            rerotated: planner.rerotated,
        })
    }
}

impl Planner<'_> {
    fn seq(&self) -> usize {
        self.rows[0].len()
    }

    fn near_keys(&self, query: &Query) -> Range<usize> {
        match query.group {
            Some(_) => query.seen.end - self.rule.window..query.seen.end,
            None => query.seen.clone(),
        }
    }

    fn far_keys(&self, query: &Query) -> Range<usize> {
        let mut end = self.near_keys(query).start;
        if !self.rule.sees_far_keys {
            end = end.min(query.origin + SINKS);
        }
        query.seen.start.min(end)..end
    }

    fn near(&self) -> Visible {
        let queries = self.rows.iter().flatten();
        let ranges = queries.map(|query| self.near_keys(query));
        self.visible(ranges.collect(), self.seq())
    }

    fn visible(&self, ranges: Vec<Range<usize>>, seq: usize) -> Visible {
        let visible = Visible::new(ranges, seq);
        ops::upload_mask(&visible, self.device);
        visible
    }

    /// Cuts the queries wherever a row's far keys must move.
    fn runs(&self) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        let mut first = 0;
        for next in 1..=self.seq() {
            let changes = |row: &Vec<Query>| row[next].grouping() != row[first].grouping();
            if next == self.seq() || self.rows.iter().any(changes) {
                runs.push(first..next);
                first = next;
            }
        }
        runs
    }

    fn restore(&mut self) -> Option<KeyRotation> {
        let mut wanted = Vec::new();
        for (row, queries) in self.rows.iter().enumerate() {
            let mut grouped = self.rerotated.row(row);
            let first_near = self.near_keys(&queries[0]).start;
            grouped.keys.end = first_near.clamp(grouped.keys.start, grouped.keys.end);
            wanted.push(grouped);
        }
        self.rotate_keys(wanted)
    }

    fn rotate_keys(&mut self, wanted: Vec<Grouped>) -> Option<KeyRotation> {
        let rotation = self.rerotated.move_to(wanted, self.rope, self.length())?;
        rotation.angles.upload(self.device);
        Some(rotation)
    }

    /// The length that chooses the frequencies. Any past the trained one gives the same.
    fn length(&self) -> usize {
        self.rule.trained_length.saturating_add(1)
    }

    fn far(&mut self, run: &Range<usize>) -> Option<Far> {
        if self.rows.iter().all(|row| row[run.start].group.is_none()) {
            return None;
        }
        let mut wanted = Vec::new();
        for (row, queries) in self.rows.iter().enumerate() {
            let last = &queries[run.end - 1];
            wanted.push(match last.group {
                Some(group) => Grouped {
                    keys: last.origin..self.far_keys(last).end,
                    group,
                },
                None => self.rerotated.row(row),
            });
        }
        let key_rotation = self.rotate_keys(wanted);

        let mut parts = vec![self.part(run, 0..SINKS, |_| 0.0)];
        if self.rule.sees_far_keys {
            let offset = |group| self.rule.score_offset(group);
            parts.push(FarPart {
                sharpness: self.rule.sharpness as f32,
                ..self.part(run, SINKS..usize::MAX, offset)
            });
        }
        Some(Far {
            key_rotation,
            query_rotation: self.query_rotation(run),
            parts,
        })
    }

    fn queries(&self, run: &Range<usize>) -> impl Iterator<Item = &Query> {
        self.rows.iter().flat_map(|row| &row[run.clone()])
    }

    fn query_rotation(&self, run: &Range<usize>) -> Angles {
        let mut shifts = Vec::new();
        for query in self.queries(run) {
            let position = query.position();
            let far_position = match query.group {
                Some(group) => self.rule.query_position(position, group),
                None => position,
            };
            shifts.push(far_position as isize - position as isize);
        }
        let angles = self.rope.shifts(&shifts, run.len(), self.length());
        angles.upload(self.device);
        angles
    }

    /// The far keys at `positions` of their segment. `offset` is given `G`.
    ///
    /// Attention takes no empty run of keys. So a query that has none here is shown one key, with an
    /// offset of minus infinity.
    fn part(
        &self,
        run: &Range<usize>,
        positions: Range<usize>,
        offset: impl Fn(usize) -> f32,
    ) -> FarPart {
        let mut ranges = Vec::new();
        let mut offsets = Vec::new();
        for query in self.queries(run) {
            let Some(group) = query.group else {
                ranges.push(0..1);
                offsets.push(f32::NEG_INFINITY);
                continue;
            };
            let far = self.far_keys(query);
            let start = far.start.max(query.origin + positions.start);
            let end = far.end.min(query.origin.saturating_add(positions.end));
            ranges.push(start.min(end - 1)..end);
            offsets.push(if start < end {
                offset(group)
            } else {
                f32::NEG_INFINITY
            });
        }
        let shape = [self.rows.len(), run.len(), 1, 1];
        FarPart {
            visible: self.visible(ranges, run.len()),
            sharpness: 1.0,
            offsets: ops::upload(offsets, shape, self.device),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Backend, RotaryEncodingConfig};

    #[test]
    fn decoding_rotates_one_key_a_token_until_the_group_grows() {
        let device = Backend::compiled()[0].open().unwrap().device;
        let rope = RotaryEncodingConfig::new(2).init().unwrap();
        let rule = SelfExtend::new(80, 20, 50);
        let mut rerotated = RerotatedKeys::default();
        let mut whole_rotations = Vec::new();
        for query in 80..200 {
            let visible = Visible::new(std::iter::once(0..query + 1).collect(), 1);
            let plan =
                SelfExtendPlan::new(Some(rule), &rope, [&visible; 2], &rerotated, &device).unwrap();
            assert!(plan.restore.is_none());
            let far = plan.runs[0].far.as_ref().unwrap();
            let keys = far.key_rotation.as_ref().unwrap().keys.clone();
            if keys != (query - 20..query - 19) {
                assert_eq!(keys, 0..query - 19);
                whole_rotations.push(query);
            }
            rerotated = plan.rerotated;
        }
        // The first tokens at which `query / G + 20 - 20 / G` reaches 50, for G from 2 to 6.
        assert_eq!(whole_rotations, [80, 108, 140, 170, 198]);
    }
}
