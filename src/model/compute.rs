//! Choosing the number type that a decoder computes in.

use super::decoder::Decoder;
use crate::ops::{Arithmetic, Compute};

impl Decoder {
    /// Sets the number type of the model's products, and returns the one that its device
    /// [uses for that](Compute::used_on). The weights stay as they are.
    ///
    /// ```
    /// # use rotary_lm::{Backend, Compute, DecoderConfig, MultiHeadAttentionConfig};
    /// # let device = Backend::Auto.open()?.device;
    /// let mut model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
    /// println!("computing in {}", model.set_compute(Compute::Bf16));
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn set_compute(&mut self, compute: Compute) -> Compute {
        let device = self.device();
        self.set_arithmetic(compute.arithmetic(&device));
        compute.used_on(&device)
    }

    fn set_arithmetic(&mut self, arithmetic: Arithmetic) {
        self.embedding.set_arithmetic(arithmetic);
        if let Some(head) = &mut self.head {
            head.set_arithmetic(arithmetic);
        }
        for site in self.config.sites() {
            let linear = self.blocks[site.block].linear_mut(site.part);
            linear.weight.set_arithmetic(arithmetic);
        }
    }

    pub(crate) fn computes_in_16_bits(&self) -> bool {
        matches!(
            self.embedding.arithmetic(),
            Arithmetic::Bf16 | Arithmetic::F16
        )
    }

    /// What one token takes in a cache, in the type that the model computes in.
    pub(crate) fn cache_bytes_per_token(&self) -> u64 {
        let in_f32 = self.config.cache_bytes_per_token() as u64;
        if self.computes_in_16_bits() {
            in_f32 / 2
        } else {
            in_f32
        }
    }

    pub(crate) fn computes_in_f16(&self) -> bool {
        self.embedding.arithmetic() == Arithmetic::F16
    }
}

/// These force bf16, so that they also run where only the model of its instruction does.
#[cfg(test)]
mod tests {
    use burn::module::{Module, ModuleVisitor, Param};
    use burn::tensor::{Device, Tensor};

    use super::*;
    use crate::ops::Host;
    use crate::{Backend, DecoderCache, DecoderConfig, MultiHeadAttentionConfig, TokenLayout};

    fn cpu() -> Option<Device> {
        let opened = Backend::Flex.open().or(Backend::NdArray.open());
        Some(opened.ok()?.device)
    }

    fn model(arithmetic: Arithmetic, device: &Device) -> Decoder {
        let attention = MultiHeadAttentionConfig::new(32, 2).with_key_heads(Some(1));
        let config = DecoderConfig::new(50, 2, 40, attention).with_init_std(0.1);
        let mut model = config.init(7, device).unwrap();
        model.set_arithmetic(arithmetic);
        model
    }

    fn rows() -> [Vec<u32>; 2] {
        [7, 11].map(|step| Vec::from_iter((0..40).map(|i| i * step % 50)))
    }

    #[track_caller]
    fn assert_rounded(found: &[f32], exact: &[f32]) {
        assert_eq!(found.len(), exact.len());
        let largest = exact.iter().fold(0.0, |top, value| value.abs().max(top));
        for (a, b) in found.iter().zip(exact) {
            assert!((a - b).abs() < 0.03 * largest, "{a} is not {b}");
        }
        assert_ne!(found, exact);
    }

    #[test]
    fn a_cache_in_bf16_is_copied_grows_and_turns_into_f32() {
        let Some(device) = cpu() else { return };
        let layout = TokenLayout::default();
        let rows = rows();
        let exact = model(Arithmetic::F32, &device);
        let rounded = model(Arithmetic::Bf16, &device);
        let expected = exact.forward(&rows[1..], &layout, None).unwrap();
        let mut cache = DecoderCache::default();
        rounded
            .forward(&[&rows[1][..25]], &layout, Some(&mut cache))
            .unwrap();
        let mut cache = cache.copy_start(19, 20);
        for (model, count) in [(&rounded, 1), (&rounded, 15), (&exact, 2), (&rounded, 3)] {
            let at = cache.len();
            let found = model.forward(&[&rows[1][at..at + count]], &layout, Some(&mut cache));
            let expected = expected.clone().narrow(1, at, count);
            assert_rounded(&Host::take(found.unwrap()), &Host::take(expected));
        }
    }

    #[test]
    fn every_gradient_in_bf16_is_near_that_in_f32() {
        struct Collect(burn::tensor::Gradients, Vec<Vec<f32>>);
        impl ModuleVisitor for Collect {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.1
                    .push(Host::take(param.val().grad(&self.0).unwrap()).to_vec());
            }
        }
        let Some(device) = cpu() else { return };
        let targets = rows().map(|row| Vec::from_iter(row.into_iter().rev().map(Some)));
        let [rounded, exact] = [Arithmetic::Bf16, Arithmetic::F32].map(|arithmetic| {
            let model = model(arithmetic, &device.clone().autodiff());
            let loss = model
                .loss(&rows(), &targets, &TokenLayout::default())
                .unwrap();
            let mut collect = Collect(loss.backward(), Vec::new());
            model.visit(&mut collect);
            collect.1
        });
        assert_eq!(rounded.len(), 20);
        for (rounded, exact) in rounded.iter().zip(&exact) {
            assert_rounded(rounded, exact);
        }
    }
}
