//! Cosines and sines, computed in f64 a page at a time. Only the pages in use exist, however far
//! out they lie.

use std::collections::BTreeMap;

use super::RotaryEncodingConfig;

const PAGE: usize = 64;

#[derive(Default)]
pub(super) struct Table {
    /// For the frequencies that hold up to the trained length.
    usual: Pages,
    /// For the last set of frequencies that a longer sequence chose.
    stretched: Pages,
    stretched_for: usize,
}

/// Each position of a page has its cosines, then its sines.
type Pages = BTreeMap<usize, Vec<f32>>;

impl Table {
    pub(super) fn row(
        &mut self,
        config: &RotaryEncodingConfig,
        position: usize,
        length: usize,
    ) -> (&[f32], &[f32]) {
        let pages = match config.scaling.regime(length) {
            0 => &mut self.usual,
            regime => {
                if std::mem::replace(&mut self.stretched_for, regime) != regime {
                    self.stretched.clear();
                }
                &mut self.stretched
            }
        };
        let rotary_dim = config.rotary_size();
        let page = pages.entry(position / PAGE).or_insert_with(|| {
            let frequencies = config.frequencies(length);
            let magnitude = config.scaling.magnitude();
            let mut page = vec![0.0; PAGE * rotary_dim];
            for (i, row) in page.chunks_exact_mut(rotary_dim).enumerate() {
                for (pair, frequency) in frequencies.iter().enumerate() {
                    let (sin, cos) = ((position / PAGE * PAGE + i) as f64 * frequency).sin_cos();
                    row[pair] = (cos * magnitude) as f32;
                    row[rotary_dim / 2 + pair] = (sin * magnitude) as f32;
                }
            }
            page
        });
        page[position % PAGE * rotary_dim..][..rotary_dim].split_at(rotary_dim / 2)
    }
}

impl std::fmt::Debug for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            f,
            "{} positions",
            (self.usual.len() + self.stretched.len()) * PAGE
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_sized_by_need() {
        let config = RotaryEncodingConfig::new(8);
        let mut table = Table::default();
        for position in (0..5).chain([131_071]) {
            table.row(&config, position, 131_072);
        }
        assert_eq!(table.usual.len(), 2);
    }
}
