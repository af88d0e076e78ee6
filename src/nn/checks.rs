//! Checks on settings and inputs, made before anything is allocated or changed.

use burn::tensor::{Device, Tensor};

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

/// Refuses a `[batch, seq, width]` input that does not fit its layer, and returns `[batch, seq]`.
pub(crate) fn check_input(x: &Tensor<3>, width: usize, device: &Device) -> Result<[usize; 2]> {
    let [batch, seq, found] = x.dims();
    ensure!(
        found == width,
        "the input has a width of {found}, but the layer has {width}"
    );
    ensure!(batch > 0 && seq > 0, "the layer needs at least one token");
    ensure!(
        x.device() == *device,
        "the input is on another device than the layer"
    );
    Ok([batch, seq])
}

/// Refuses a selection of rows that a cache of `batch` rows does not have.
pub(super) fn check_rows(rows: &[usize], batch: usize) -> Result<()> {
    ensure!(
        !rows.is_empty() && rows.iter().all(|&row| row < batch),
        "select one or more of the cache's {batch} rows, counted from 0, not {rows:?}"
    );
    Ok(())
}
