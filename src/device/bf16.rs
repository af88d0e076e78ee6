//! Whether a GPU multiplies bf16 in hardware. Backends also accept it on cards that only emulate it.

use burn::tensor::Device;

pub(crate) fn has_bf16_units(device: &Device) -> bool {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "cube")]
        burn::backend::DispatchDevice::Cube(cube) => {
            let bf16 = burn::backend::cubecl::dtype_to_storage_type(burn::tensor::DType::BF16);
            let client = cube.client();
            let units = &client.properties().features.matmul;
            units
                .cmma
                .iter()
                .chain(&units.mma)
                .any(|shape| shape.a_type == bf16)
        }
        // tch cannot ask for a card's age. But flash attention came to the same cards as bf16 did, and
        // libtorch picks it only for those.
        #[cfg(feature = "tch")]
        #[allow(deprecated)]
        &burn::backend::DispatchDevice::LibTorch(
            card @ burn::backend::libtorch::LibTorchDevice::Cuda(_),
        ) => {
            const FLASH: i64 = 1;
            const CUDNN: i64 = 3;
            let choice = tch::Tensor::f_zeros([1, 1, 16, 64], (tch::Kind::BFloat16, card.into()))
                .and_then(|x| {
                    tch::Tensor::f_internal_fused_sdp_choice(
                        &x,
                        &x,
                        &x,
                        None::<tch::Tensor>,
                        0.0,
                        true,
                        None,
                        false,
                    )
                });
            matches!(choice, Ok(FLASH | CUDNN))
        }
        #[allow(unreachable_patterns)]
        _ => false,
    }
}
