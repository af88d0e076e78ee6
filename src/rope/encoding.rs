//! The layer that rotates queries and keys.

use std::sync::{Arc, Mutex, PoisonError};

use burn::module::Module;
use burn::tensor::Tensor;

use super::config::{MultiAxis, Pairing, RotaryEncodingConfig};
use super::positions::Positions;
use super::table::Table;
use crate::error::ensure;
use crate::ops::{self, Angles};

/// The order of a tensor's axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axes {
    /// `[batch, heads, seq, dim]`.
    HeadsFirst,
    /// `[batch, seq, heads, dim]`.
    SeqFirst,
}

/// Rotates queries and keys by their positions. It has no parameters and works on any device.
///
/// Angles are computed in f64 and tabulated as positions are first used. Clones share the table.
///
/// ```
/// use burn::tensor::Tensor;
/// use rotary_lm::{Axes, Backend, Pairing, RotaryEncodingConfig};
///
/// let device = Backend::Auto.open()?.device;
/// let rope = RotaryEncodingConfig::new(4).with_pairing(Pairing::Interleaved).init()?;
/// let x = Tensor::<4>::from_floats([[[[1.0, 2.0, 3.0, 4.0]]]], &device);
///
/// let at_one = rope.forward(x, 1, Axes::HeadsFirst).try_into_vec_as::<f32>().unwrap();
/// assert!((at_one[0] - (1f32.cos() - 2.0 * 1f32.sin())).abs() < 1e-6);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct RotaryEncoding {
    #[module(skip)]
    config: RotaryEncodingConfig,
    #[module(skip)]
    table: Arc<Mutex<Table>>,
}

impl RotaryEncodingConfig {
    /// Checks the settings and makes the encoding.
    pub fn init(&self) -> crate::Result<RotaryEncoding> {
        self.check()?;
        Ok(RotaryEncoding {
            config: self.clone(),
            table: Default::default(),
        })
    }
}

impl RotaryEncoding {
    /// Rotates one tensor. A plain number for `positions` is the position of the first token.
    ///
    /// # Shapes
    /// `x` and the result have the same shape, in the order of `axes`.
    ///
    /// # Panics
    /// If the last axis is not the head size, or `positions` does not fit the batch or the axes.
    pub fn forward(&self, x: Tensor<4>, positions: impl Into<Positions>, axes: Axes) -> Tensor<4> {
        let angles = self.angles_for(&x, &positions.into(), axes);
        ops::rotate(x, &angles, axes == Axes::HeadsFirst)
    }

    /// Rotates queries and keys by the same positions, as [`RotaryEncoding::forward`] does each.
    ///
    /// # Shapes
    /// The two may differ in their number of heads.
    pub fn forward_qk(
        &self,
        queries: Tensor<4>,
        keys: Tensor<4>,
        positions: impl Into<Positions>,
        axes: Axes,
    ) -> (Tensor<4>, Tensor<4>) {
        assert_eq!(
            queries.dims()[3],
            keys.dims()[3],
            "queries and keys must have one head size"
        );
        let angles = self.angles_for(&queries, &positions.into(), axes);
        [queries, keys]
            .map(|x| ops::rotate(x, &angles, axes == Axes::HeadsFirst))
            .into()
    }

    /// The settings that this was made from.
    pub fn config(&self) -> &RotaryEncodingConfig {
        &self.config
    }

    /// Radians per position for each pair, in a sequence of `length` tokens.
    /// Only dynamic NTK and LongRoPE read `length`.
    pub fn frequencies(&self, length: usize) -> Vec<f64> {
        self.config.frequencies(length)
    }

    /// One row of the table: each pair's cosine and sine at `position`, times the scaling's
    /// magnitude.
    pub fn cos_sin(&self, position: usize, length: usize) -> (Vec<f32>, Vec<f32>) {
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        let (cos, sin) = table.row(&self.config, position, length);
        (cos.to_vec(), sin.to_vec())
    }

    /// Refuses positions on other axes than the config's. Positions on one axis count for every axis.
    pub(crate) fn check_axes(&self, positions: &Positions) -> crate::Result<()> {
        let own = self
            .config
            .multi_axis
            .as_ref()
            .map_or(1, |axes| axes.pairs().len());
        let given = positions.axes();
        ensure!(
            given == 1 || given == own,
            "the positions have {given} axes, but RoPE is set up for {own}; see `RotaryEncodingConfig::multi_axis`"
        );
        Ok(())
    }

    fn angles_for(&self, x: &Tensor<4>, positions: &Positions, axes: Axes) -> Angles {
        let [batch, outer, inner, dim] = x.dims();
        assert_eq!(
            dim, self.config.head_dim,
            "the last axis must be the head size"
        );
        self.angles(
            positions,
            batch,
            if axes == Axes::HeadsFirst {
                inner
            } else {
                outer
            },
        )
    }

    /// The angles that move vectors which are already rotated by `shifts` positions. `shifts` is
    /// `[batch, seq]`.
    pub(crate) fn shifts(&self, shifts: &[isize], seq: usize, length: usize) -> Angles {
        let frequencies = self.frequencies(length);
        Angles::new(
            [shifts.len() / seq, seq, frequencies.len()],
            self.config.pairing == Pairing::Interleaved,
            |token, cos, sin| {
                for (pair, frequency) in frequencies.iter().enumerate() {
                    let angle = shifts[token] as f64 * frequency;
                    cos[pair] = angle.cos() as f32;
                    sin[pair] = angle.sin() as f32;
                }
            },
        )
    }

    pub(crate) fn angles(&self, positions: &Positions, batch: usize, seq: usize) -> Angles {
        if let Err(error) = positions.check(batch, seq).and(self.check_axes(positions)) {
            panic!("{error}");
        }
        let all_pairs = [self.config.rotary_size() / 2];
        let multi_axis = self
            .config
            .multi_axis
            .as_ref()
            .filter(|_| positions.axes() > 1);
        let pairs_by_axis = multi_axis.map_or(&all_pairs[..], MultiAxis::pairs);
        let rows = positions.distinct_rows();
        let lengths = positions.lengths(rows, seq);
        let mut table = self.table.lock().unwrap_or_else(PoisonError::into_inner);
        let interleaved = self.config.pairing == Pairing::Interleaved;
        Angles::new([rows, seq, all_pairs[0]], interleaved, |token, cos, sin| {
            let mut first = 0;
            for (axis, count) in pairs_by_axis.iter().enumerate() {
                let position = positions.at(axis, token / seq, token % seq);
                let (all_cos, all_sin) = table.row(&self.config, position, lengths[token]);
                let pairs = first..first + count;
                cos[pairs.clone()].copy_from_slice(&all_cos[pairs.clone()]);
                sin[pairs.clone()].copy_from_slice(&all_sin[pairs]);
                first += count;
            }
        })
    }
}
