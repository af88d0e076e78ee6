//! A mean with its uncertainty.

use std::fmt;

/// A mean, and how far the truth may lie from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Estimate {
    pub(super) mean: f64,
    /// Half of the 95% confidence interval. It is NaN with fewer than two samples.
    pub(super) margin: f64,
}

impl Estimate {
    /// From groups of values, each one independent sample. NaN values are left out, and a group
    /// weighs as much as it has values.
    pub(super) fn of_groups(values: impl IntoIterator<Item = (usize, f64)>) -> Self {
        let mut groups: Vec<Group> = Vec::new();
        for (group, value) in values.into_iter().filter(|(_, value)| !value.is_nan()) {
            groups.resize(groups.len().max(group + 1), Group::default());
            groups[group].sum += value;
            groups[group].count += 1.0;
        }
        groups.retain(|group| group.count > 0.0);
        let count: f64 = groups.iter().map(|group| group.count).sum();
        let mean = groups.iter().map(|group| group.sum).sum::<f64>() / count;
        let samples = groups.len() as f64;
        let square = |group: &Group| (group.sum - mean * group.count).powi(2);
        let squares: f64 = groups.iter().map(square).sum();
        let standard_error = (squares * samples / (samples - 1.0)).sqrt() / count;
        Self {
            mean,
            margin: student_t(groups.len().saturating_sub(1)) * standard_error,
        }
    }

    pub(crate) fn of(samples: impl IntoIterator<Item = f64>) -> Self {
        Self::of_groups(samples.into_iter().enumerate())
    }

    /// Whether the whole interval is above zero.
    pub(crate) fn is_positive(self) -> bool {
        self.mean > self.margin
    }

    /// Whether the whole interval is on one side of zero.
    pub(super) fn excludes_zero(self) -> bool {
        self.mean.abs() > self.margin
    }
}

#[derive(Clone, Default)]
struct Group {
    sum: f64,
    count: f64,
}

/// The 97.5% point of Student's t, to within 1%.
fn student_t(degrees_of_freedom: usize) -> f64 {
    let n = degrees_of_freedom as f64;
    match degrees_of_freedom {
        0 => f64::NAN,
        1 => 12.706,
        2 => 4.303,
        _ => 1.96 + 2.372 / n + 2.823 / n.powi(2) + 2.556 / n.powi(3),
    }
}

/// Takes a precision and a `+` flag.
impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.mean.is_nan() {
            return f.write_str("-");
        }
        fmt::Display::fmt(&self.mean, f)?;
        if self.margin.is_nan() {
            return Ok(());
        }
        let precision = f.precision().unwrap_or(3);
        write!(f, " ±{:.precision$}", self.margin)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_margin_is_that_of_a_t_test() {
        // The deviation is sqrt(2.5), and tables give 2.776 for four degrees of freedom.
        let estimate = Estimate::of([1.0, 2.0, f64::NAN, 3.0, 4.0, 5.0]);
        assert_eq!(estimate.mean, 3.0);
        assert!((estimate.margin - 2.776 * 0.5_f64.sqrt()).abs() < 0.01);
        assert_eq!(format!("{estimate:+.1}"), "+3.0 ±2.0");
        assert!(estimate.is_positive() && !Estimate::of([7.0]).is_positive());
        for (n, table) in [(3, 3.182), (9, 2.262), (31, 2.040)] {
            assert!((student_t(n) / table - 1.0).abs() < 0.01);
        }
    }
}
