//! Models that answer any prompt with one fixed script.

use std::collections::BTreeMap;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::support::*;

const END: &str = "<|im_end|>";
const WIDTH: usize = 80;

/// As Qwen3's.
pub const TEMPLATE: &str = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}\
    {% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}\
    {% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n\
    {% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}";

/// A scratch folder whose model `chat` writes `script`, one token for each of its texts, and stops.
/// The texts must differ. Those that are whole tags become added tokens, `special` or not.
pub fn scripted(script: &[&str], template: &str, special: bool) -> Scratch {
    let scratch = Scratch::new();
    let mut vocabulary = Vec::from_iter((0..=255).map(|byte| vec![byte]));
    let mut added = Vec::new();
    let mut next_ids = Vec::new();
    for &text in script.iter().chain(&[END, "<|im_start|>"]) {
        let id = vocabulary.len();
        let is_between =
            |open, close| text.starts_with(open) && text.find(close) == Some(text.len() - 1);
        let is_tag = is_between('<', '>') || (is_between('[', ']') && text == text.to_uppercase());
        if is_tag {
            added.push(json!({
                "id": id, "content": text, "special": special || text.starts_with("<|im"),
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }));
        }
        vocabulary.push(text.into());
        next_ids.push(id);
    }
    next_ids.pop();
    write_tokenizer(&scratch, &vocabulary, &added);
    write_weights(&scratch, vocabulary.len(), &next_ids);
    scratch.write("chat/chat_template.jinja", template);
    scratch
}

fn write_tokenizer(scratch: &Scratch, vocabulary: &[Vec<u8>], added: &[Value]) {
    // GPT-2 gives the bytes that do not print the characters from U+0100 on.
    let prints = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let character = |byte: &u8| match prints(byte) {
        true => char::from(*byte),
        false => char::from_u32(256 + (0..*byte).filter(|b| !prints(b)).count() as u32).unwrap(),
    };
    let mut ids = Map::new();
    for (id, bytes) in vocabulary.iter().enumerate() {
        let earlier = ids.insert(bytes.iter().map(character).collect(), id.into());
        assert!(earlier.is_none(), "a script has {bytes:?} twice");
    }
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let tokenizer = json!({
        "version": "1.0", "added_tokens": added, "pre_tokenizer": bytes, "decoder": bytes,
        "model": {"type": "BPE", "vocab": ids, "merges": []},
    });
    scratch.write("chat/tokenizer.json", tokenizer.to_string());
    let settings = json!({"eos_token": END});
    scratch.write("chat/tokenizer_config.json", settings.to_string());
}

/// The one block does nothing. A token's embedding is its place in the script, and the head maps
/// that to the next token. Any other token leads to the script's start.
fn write_weights(scratch: &Scratch, vocab_size: usize, script: &[usize]) {
    let mut embedding = vec![0.0f32; vocab_size * WIDTH];
    let mut head = embedding.clone();
    for id in 0..vocab_size {
        let place = script[..script.len() - 1].iter().position(|&own| own == id);
        embedding[id * WIDTH + place.map_or(0, |place| place + 1)] = 1.0;
    }
    for (place, id) in script.iter().enumerate() {
        head[id * WIDTH + place] = 10.0;
    }
    let mut tensors = BTreeMap::new();
    let mut add = |name: &str, shape: &[usize], values: Vec<f32>| {
        tensors.insert(format!("{name}.weight"), (shape.to_vec(), values));
    };
    add("model.embed_tokens", &[vocab_size, WIDTH], embedding);
    add("lm_head", &[vocab_size, WIDTH], head);
    for norm in [
        "norm",
        "layers.0.input_layernorm",
        "layers.0.post_attention_layernorm",
    ] {
        add(&format!("model.{norm}"), &[WIDTH], vec![1.0; WIDTH]);
    }
    for projection in [
        "self_attn.q",
        "self_attn.k",
        "self_attn.v",
        "self_attn.o",
        "mlp.gate",
        "mlp.up",
        "mlp.down",
    ] {
        let name = format!("model.layers.0.{projection}_proj");
        add(&name, &[WIDTH, WIDTH], vec![0.0; WIDTH * WIDTH]);
    }
    let views = tensors.iter().map(|(name, (shape, values))| {
        let view = TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values));
        (name, view.unwrap())
    });
    let bytes = safetensors::serialize(views, None).unwrap();
    scratch.write("chat/model.safetensors", bytes);
    let config = json!({
        "model_type": "llama", "vocab_size": vocab_size, "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 4096,
        "tie_word_embeddings": false, "bos_token_id": null, "eos_token_id": script.last(),
    });
    scratch.write("chat/config.json", config.to_string());
}
