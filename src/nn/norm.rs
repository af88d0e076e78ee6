//! RMS norm.

use burn::config::Config;
use burn::module::Module;
use burn::tensor::{Device, Tensor};

use super::checks::{positive, within};
use super::linear::on_rows;
use crate::error::ensure;
use crate::ops::{self, Norm, Parameter, parameter};

/// Settings for an [`RmsNorm`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct RmsNormConfig {
    /// The size of each vector.
    pub width: usize,
    /// Added to the mean square, under the root.
    #[config(default = 1e-5)]
    pub epsilon: f64,
    /// Added to the gain. Gemma stores its gains less 1, so its offset is 1.
    #[config(default = 0.0)]
    pub offset: f64,
}

impl RmsNormConfig {
    /// A trainable norm whose `offset + gain` is 1.
    pub fn init(&self, device: &Device) -> crate::Result<RmsNorm> {
        within("the width", self.width, 1 << 24)?;
        check_norm(self.epsilon, self.offset)?;
        let offset = self.offset as f32;
        let gain = parameter(vec![1.0 - offset; self.width], [self.width], device, true);
        Ok(RmsNorm {
            gain: gain.into(),
            epsilon: self.epsilon as f32,
            offset,
        })
    }
}

pub(super) fn check_norm(epsilon: f64, offset: f64) -> crate::Result<()> {
    ensure!(
        offset.is_finite(),
        "the norm's offset must be finite, not {offset}"
    );
    positive("the norm's epsilon", epsilon)
}

/// Scales each vector to a root mean square of 1, and then each element by `offset + gain`.
///
/// ```
/// use burn::tensor::Tensor;
/// use rotary_lm::{Backend, nn::RmsNormConfig};
///
/// let device = Backend::Auto.open()?.device;
/// let norm = RmsNormConfig::new(2).init(&device)?;
/// let out = norm.forward(Tensor::<1>::from_floats([5.0, -5.0], &device));
/// assert!((out.max().into_scalar::<f32>() - 1.0).abs() < 1e-5);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct RmsNorm {
    pub(crate) gain: Parameter<1>,
    pub(super) epsilon: f32,
    pub(super) offset: f32,
}

impl RmsNorm {
    /// Normalizes the last axis.
    ///
    /// # Shapes
    /// `x` and the result are `[..., width]`.
    ///
    /// # Panics
    /// If `x` is empty, or its last axis has another size.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        on_rows(x, |rows| self.forward_rows(rows))
    }

    pub(crate) fn forward_rows(&self, x: Tensor<2>) -> Tensor<2> {
        ops::rms_norm(x, self.settings())
    }

    pub(super) fn settings(&self) -> Norm {
        Norm {
            gain: ops::to_f32(self.gain.val()),
            offset: self.offset,
            epsilon: self.epsilon,
        }
    }
}
