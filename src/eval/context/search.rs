//! The search for the best base.

use super::report::ContextReport;
use crate::rope::raised_base;

impl ContextReport {
    /// The next base to try: the one that NTK implies, then upwards while that helps, then into the
    /// wider gap beside the best. The loss is taken to have one dip in the logarithm of the base.
    pub(super) fn next_base(&self, factor: f64) -> Option<f64> {
        let own = self.unscaled.config().base;
        let dim = self.unscaled.config().rotary_size();
        let raised = self
            .rows
            .iter()
            .filter(|row| ["ntk", "base"].contains(&&*row.scaling));
        let mut tried: Vec<(f64, f64)> = raised
            .map(|row| (raised_base(row.base, row.scale, dim), row.loss))
            .collect();
        tried.push((own, f64::INFINITY));
        tried.sort_by(|a, b| a.0.total_cmp(&b.0));
        let best = (0..tried.len()).min_by(|&a, &b| tried[a].1.total_cmp(&tried[b].1))?;
        let below = tried[best.saturating_sub(1)].0;
        let here = tried[best].0;
        let next = match tried.get(best + 1) {
            _ if tried.len() == 1 => raised_base(own, factor, dim),
            None => here * factor.max(2.0),
            Some(&(above, _)) => (here
                * if above / here >= 0.9 * here / below {
                    above
                } else {
                    below
                })
            .sqrt(),
        };
        let rounded: f64 = format!("{next:.2e}").parse().ok()?;
        tried
            .iter()
            .all(|(base, _)| (base / rounded - 1.0).abs() > 0.01)
            .then_some(rounded)
    }
}
