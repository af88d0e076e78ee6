//! What users build from a decoder's public parts: a model of their own, and beam search.

use burn::module::Module;
use burn::optim::GradientsParams;
use burn::tensor::Tensor;
use rotary_lm::nn::{Block, LayerState, RmsNorm};
use rotary_lm::{
    Compute, Decoder, DecoderCache, Embedding, LoraConfig, SelfExtend, TokenLayout, WeightType,
};

use crate::own_mixer::hybrid;
use crate::support::*;

#[derive(Module, Debug)]
struct OwnModel {
    embedding: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
}

impl OwnModel {
    fn of(decoder: Decoder) -> Self {
        let parts = decoder.into_parts();
        Self {
            embedding: parts.embedding,
            layers: parts.blocks,
            norm: parts.norm,
        }
    }

    fn logits(&self, tokens: &[u32], states: &mut [LayerState]) -> Tensor<3> {
        let mut x = self.embedding.forward(&[tokens]).unwrap();
        for (index, block) in self.layers.iter().enumerate() {
            x = block
                .forward(x, &TokenLayout::default(), states.get_mut(index))
                .unwrap();
        }
        self.embedding.logits(self.norm.forward(x)).unwrap()
    }
}

#[test]
fn a_model_assembled_from_a_decoders_parts_has_its_logits() {
    let device = device().autodiff();
    let tokens = tokens();
    for name in ["llama", "qwen3", "phi3", "gemma3", "olmo2", "granite"] {
        let mut decoder = checkpoint(name).load(WeightType::Auto, &device).unwrap();
        decoder
            .attach_lora(&LoraConfig::default().with_tokens([3]), 0)
            .unwrap();
        let expected = values(
            decoder
                .logits(&[&tokens], &TokenLayout::default(), None)
                .unwrap(),
        );
        let trained = GradientsParams::from_grads(loss(&decoder).backward(), &decoder).len();

        let model = OwnModel::of(decoder);
        let logits = model.logits(&tokens, &mut []);
        assert_eq!(values(logits.clone()), expected, "{name}");
        let grads = GradientsParams::from_grads(logits.sum().backward(), &model);
        assert_eq!(grads.len(), trained, "{name}");

        let model = model.valid();
        let mut states = vec![LayerState::default(); model.layers.len()];
        let chunks = tokens
            .chunks(13)
            .flat_map(|chunk| values(model.logits(chunk, &mut states)));
        assert_close(&Vec::from_iter(chunks), &expected, PARITY, name);
    }
}

#[test]
fn selected_rows_of_a_cache_go_on_as_their_own_sequences_would() {
    let device = device();
    let layout = TokenLayout::default();
    let plain = checkpoint("llama").load(WeightType::Auto, &device).unwrap();
    let extended = plain
        .clone()
        .with_self_extend(Some(SelfExtend::new(8, 3, 6)));
    let mut rounded = plain.clone();
    rounded.set_compute(Compute::Bf16);
    let recurrent = hybrid(&device).into_decoder();
    for (model, tolerance) in [
        (plain, PARITY),
        (extended.unwrap(), PARITY),
        (recurrent, PARITY),
        (rounded, 0.1),
    ] {
        let mut cache = DecoderCache::default();
        let mut beams = vec![tokens()[..11].to_vec()];
        model
            .last_logits(&beams, &layout, Some(&mut cache))
            .unwrap();
        for (step, parents) in [&[0, 0, 0][..], &[2, 0, 0], &[1, 2, 0, 1], &[3, 1]]
            .into_iter()
            .enumerate()
        {
            assert_refused(cache.select_rows(&[0, beams.len()]), &["rows"]);
            assert_refused(cache.select_rows(&[]), &["one or more"]);
            cache.select_rows(parents).unwrap();
            let next = Vec::from_iter((0..parents.len()).map(|row| [(7 * row + step) as u32]));
            let grown = parents
                .iter()
                .zip(&next)
                .map(|(&row, token)| [&beams[row][..], token].concat());
            beams = grown.collect();
            let found = model.last_logits(&next, &layout, Some(&mut cache)).unwrap();
            let expected = model.last_logits(&beams, &layout, None).unwrap();
            assert_close(&values(found), &values(expected), tolerance, step);
        }
    }
}
