//! A linear layer, with LoRA if the model has an adapter.

use std::array::from_fn;

use burn::config::Config;
use burn::module::{Module, Param};
use burn::tensor::{Device, Distribution, Tensor};

use super::checks::within;
use super::lora::Lora;
use crate::error::ensure;
use crate::ops::{self, Host, LowRank, Parameter, Projection, Weight, parameter};

/// Settings for a [`Linear`] layer.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct LinearConfig {
    /// The size of each input vector.
    pub inputs: usize,
    /// The size of each output vector.
    pub outputs: usize,
    /// Whether a bias is added.
    #[config(default = false)]
    pub bias: bool,
}

impl LinearConfig {
    /// A trainable layer with random weights from the device's generator, uniform within
    /// `1 / sqrt(inputs)`.
    pub fn init(&self, device: &Device) -> crate::Result<Linear> {
        check_shape([self.outputs, self.inputs])?;
        let zeros = || parameter(vec![0.0; self.outputs], [self.outputs], device, true);
        Ok(Linear {
            weight: Weight::from_tensor(random_values([self.outputs, self.inputs], device)),
            bias: self.bias.then(zeros).map(Parameter::from),
            lora: None,
        })
    }
}

/// `x * weight^T + bias`. The weight is `[outputs, inputs]`, as PyTorch keeps it.
///
/// ```
/// use burn::tensor::Tensor;
/// use rotary_lm::{Backend, nn::Linear};
///
/// let device = Backend::Auto.open()?.device;
/// let weight = Tensor::from_floats([[1.0, 2.0], [0.0, -1.0]], &device);
/// let layer = Linear::from_tensors(weight, None)?;
/// let out = layer.forward(Tensor::<1>::from_floats([3.0, 4.0], &device));
/// assert_eq!(out.try_into_vec_as::<f32>().unwrap(), [11.0, -4.0]);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct Linear {
    pub(crate) weight: Weight,
    pub(crate) bias: Option<Parameter<1>>,
    pub(crate) lora: Option<Lora>,
}

impl Linear {
    /// A trainable layer with the given `[outputs, inputs]` weight and `[outputs]` bias.
    pub fn from_tensors(weight: Tensor<2>, bias: Option<Tensor<1>>) -> crate::Result<Self> {
        let shape = weight.dims();
        check_shape(shape)?;
        if let Some(bias) = &bias {
            let [size] = bias.dims();
            ensure!(
                size == shape[0],
                "a bias of {size} values does not fit a weight of {shape:?}"
            );
        }
        Ok(Self {
            weight: Weight::from_tensor(weight),
            bias: bias.map(|bias| Param::from_tensor(ops::to_f32(bias).detach()).into()),
            lora: None,
        })
    }

    /// Applies the layer to the last axis.
    ///
    /// # Shapes
    /// `x` is `[..., inputs]` and the result `[..., outputs]`.
    ///
    /// # Panics
    /// If `x` is empty, or its last axis has another size.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        on_rows(x, |rows| self.forward_rows(rows, &[]))
    }

    /// The size of each input vector.
    pub fn inputs(&self) -> usize {
        self.weight.shape()[1]
    }

    /// The size of each output vector.
    pub fn outputs(&self) -> usize {
        self.weight.shape()[0]
    }

    /// `first_tokens` are the rows that start a sequence.
    pub(crate) fn forward_rows(&self, x: Tensor<2>, first_tokens: &[usize]) -> Tensor<2> {
        self.add_bias(ops::project(x, &self.weight, self.factors(), first_tokens))
    }

    fn factors(&self) -> Option<LowRank> {
        self.lora.as_ref().map(Lora::factors)
    }

    fn add_bias(&self, out: Tensor<2>) -> Tensor<2> {
        match &self.bias {
            Some(bias) => ops::to_f32(out) + ops::to_f32(bias.val()).unsqueeze(),
            None => out,
        }
    }

    /// The weight with its LoRA added in.
    pub(crate) fn merged(&self) -> Vec<f32> {
        let mut weight = self.weight.to_f32();
        if let Some(lora) = &self.lora {
            for (value, change) in weight
                .iter_mut()
                .zip(Host::take(lora.weight_change()).iter())
            {
                *value += change;
            }
        }
        weight
    }
}

fn check_shape([outputs, inputs]: [usize; 2]) -> crate::Result<()> {
    within("the number of inputs", inputs, 1 << 24)?;
    within("the number of outputs", outputs, 1 << 24)
}

/// `[outputs, inputs]`, uniform within `1 / sqrt(inputs)`.
pub(super) fn random_values(shape: [usize; 2], device: &Device) -> Tensor<2> {
    let bound = (shape[1] as f64).sqrt().recip();
    Tensor::random(shape, Distribution::Uniform(-bound, bound), device)
}

/// Runs `layer` in f32 on `x` as `[tokens, width]`. The result has the other axes and the float
/// type of `x`.
pub(crate) fn on_rows<const D: usize>(
    x: Tensor<D>,
    layer: impl FnOnce(Tensor<2>) -> Tensor<2>,
) -> Tensor<D> {
    let mut shape = x.dims();
    let dtype = x.dtype();
    assert!(!shape.contains(&0), "the input is empty: {shape:?}");
    let tokens: usize = shape[..D - 1].iter().product();
    let out = layer(ops::to_f32(x).reshape([tokens, shape[D - 1]]));
    shape[D - 1] = out.dims()[1];
    out.reshape(shape).cast(dtype)
}

/// `N` outputs of the given widths, from `N` layers or from one that holds them all. They may be in
/// the device's compute dtype.
pub(super) fn project_all<const N: usize>(
    layers: &[Linear],
    x: Tensor<2>,
    widths: [usize; N],
    first_tokens: &[usize],
) -> [Tensor<2>; N] {
    if let [fused] = layers {
        return ops::split_into(fused.forward_rows(x, first_tokens), widths);
    }
    let projections = layers.iter().map(|layer| Projection {
        weight: &layer.weight,
        lora: layer.factors(),
    });
    let mut outputs = ops::project_each(x, projections.collect(), first_tokens).into_iter();
    from_fn(|i| layers[i].add_bias(outputs.next().expect("there is one for each layer")))
}
