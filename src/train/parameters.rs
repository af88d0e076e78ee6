//! A model's trainable parameters as one list of flat tensors. Their order is that of a
//! version 1 save.

use std::ops::Range;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Gradients, Tensor};

use crate::model::Decoder;
use crate::ops::Host;

fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let len = tensor.shape().num_elements();
    tensor.reshape([len])
}

/// A lazy parameter is frozen, and `is_require_grad` would convert it to f32.
fn is_trained<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    param.is_initialized() && param.is_require_grad()
}

/// The values, outside the graph.
pub(super) fn values(model: &Decoder) -> Vec<Tensor<1>> {
    struct Collect(Vec<Tensor<1>>);
    impl ModuleVisitor for Collect {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if is_trained(param) {
                self.0.push(flat(param.val().without_autodiff()));
            }
        }
    }
    let mut collect = Collect(Vec::new());
    model.visit(&mut collect);
    collect.0
}

/// A checksum of every parameter, frozen ones too.
pub(super) fn checksum(model: &Decoder) -> u32 {
    struct Hash(crc32fast::Hasher);
    impl ModuleVisitor for Hash {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0
                .update(bytemuck::cast_slice(&Host::take(param.val())));
        }
    }
    let mut hash = Hash(crc32fast::Hasher::new());
    model.visit(&mut hash);
    hash.0.finalize()
}

/// The parameters as they are saved, which does not depend on the device: a matrix that is held in
/// shards is one.
#[derive(Default)]
pub(super) struct Layout {
    /// Each one's path in the module, and its shape.
    pub(super) listing: Vec<(String, Vec<usize>)>,
    /// Where each one's shards are in [`values`].
    pub(super) shards: Vec<Range<usize>>,
}

impl Layout {
    pub(super) fn of(model: &Decoder) -> Self {
        /// The path has each module's name, and the type that it is a field of.
        struct Collect(Vec<(String, String)>, Layout);
        impl ModuleVisitor for Collect {
            fn enter_module(&mut self, name: &str, container: &str) {
                self.0.push((name.to_owned(), container.to_owned()));
            }

            fn exit_module(&mut self, _name: &str, _container: &str) {
                self.0.pop();
            }

            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                if is_trained(param) {
                    self.1.add(&self.0, &param.val().dims());
                }
            }
        }
        let mut collect = Collect(Vec::new(), Self::default());
        model.visit(&mut collect);
        collect.1
    }

    fn add(&mut self, path: &[(String, String)], shape: &[usize]) {
        // Only our own matrices have shards. A list in a user's mixer holds separate parameters.
        let shard: Option<usize> = match path {
            [.., (_, owner), (index, _)]
                if owner == "Struct:Linear" || owner == "Struct:Decoder" =>
            {
                index.parse().ok()
            }
            _ => None,
        };
        if let (Some(1..), Some((_, whole)), Some(shards)) =
            (shard, self.listing.last_mut(), self.shards.last_mut())
        {
            whole[0] += shape[0];
            shards.end += 1;
            return;
        }
        let names = &path[..path.len() - usize::from(shard.is_some())];
        let name = Vec::from_iter(names.iter().map(|(name, _)| name.as_str())).join(".");
        let first = self.shards.last().map_or(0, |shards| shards.end);
        self.listing.push((name, shape.to_vec()));
        self.shards.push(first..first + 1);
    }

    /// The number of values.
    pub(super) fn len(&self) -> usize {
        self.listing
            .iter()
            .map(|(_, shape)| shape.iter().product::<usize>())
            .sum()
    }
}

/// Each parameter's gradient, where this backward pass reached it.
pub(super) fn gradients(model: &Decoder, grads: &mut Gradients) -> Vec<Option<Tensor<1>>> {
    struct Collect<'a>(&'a mut Gradients, Vec<Option<Tensor<1>>>);
    impl ModuleVisitor for Collect<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if is_trained(param) {
                self.1.push(param.val().grad_remove(self.0).map(flat));
            }
        }
    }
    let mut collect = Collect(grads, Vec::new());
    model.visit(&mut collect);
    collect.1
}

/// Replaces each parameter. `change` is given its only handle, so it can work in place, and whether
/// it is a matrix.
pub(super) fn update(model: Decoder, change: impl FnMut(Tensor<1>, bool) -> Tensor<1>) -> Decoder {
    struct Change<F>(F);
    impl<F: FnMut(Tensor<1>, bool) -> Tensor<1>> ModuleMapper for Change<F> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if !is_trained(&param) {
                return param;
            }
            param.map(|tensor| {
                let shape = tensor.dims();
                (self.0)(flat(tensor.without_autodiff()), D > 1)
                    .reshape(shape)
                    .autodiff()
                    .require_grad()
            })
        }
    }
    model.map(&mut Change(change))
}
