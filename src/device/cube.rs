//! What the CubeCL backends do before they are given a model.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use burn::tensor::{Device, Tensor};
use burn_cubecl::cubecl::config::cache::CacheConfig;
use burn_cubecl::cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};

/// Has CubeCL keep compiled kernels, and not only its tuning results, for later processes. Its default
/// place is the `target` folder of whichever Cargo project the user stands in, so that becomes the user's
/// cache folder. A program that has configured CubeCL itself keeps its own choices.
pub(super) fn keep_compiled_kernels() {
    static CONFIGURED: Once = Once::new();
    CONFIGURED.call_once(|| {
        let mut config = CubeClRuntimeConfig::from_current_dir().override_from_env();
        config.compilation.cache = true;
        if matches!(config.environment.path, CacheConfig::Target) {
            config.environment.path = CacheConfig::Global;
        }
        CubeClRuntimeConfig::try_set(config);
    });
}

/// Runs a kernel on the device, or says why that failed. CubeCL starts a device at its first use, and
/// panics if it cannot. It finds that CUDA's math library is missing only when a kernel calls it.
pub(super) fn probe(device: &Device) -> Result<(), String> {
    let run = || {
        Tensor::<1>::from_floats([0.0], device)
            .exp()
            .try_into_vec_as::<f32>()
    };
    match catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(values)) if values == [1.0] => Ok(()),
        Ok(Ok(values)) => Err(format!("exp(0) gave {values:?}")),
        Ok(Err(error)) => Err(error.to_string()),
        Err(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let message = formatted.or(panic.downcast_ref::<&str>().copied());
            Err(message.unwrap_or("it did not start").to_owned())
        }
    }
}
