//! Checks on settings, made before anything is allocated for them.

use crate::error::{Result, ensure};

pub(super) const MAX_WIDTH: usize = 1 << 17;

/// Refuses a size that is zero or absurd.
pub(crate) fn within(name: &str, value: usize, limit: usize) -> Result<()> {
    ensure!(
        (1..=limit).contains(&value),
        "{name} must be from 1 to {limit}, not {value}"
    );
    Ok(())
}

/// Refuses a number that is not finite and above 0.
pub(crate) fn positive(name: &str, value: f64) -> Result<()> {
    ensure!(
        value > 0.0 && value.is_finite(),
        "{name} must be above 0, not {value}"
    );
    Ok(())
}
