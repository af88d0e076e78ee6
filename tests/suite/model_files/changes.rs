//! Model files that change while they are mapped.

use std::fs;
use std::path::{Path, PathBuf};

use rotary_lm::{GenerateConfig, GgufType, LoadOptions, Pretrained};

use crate::support::*;

/// A model of each format, and the file of its weights.
fn models(scratch: &Scratch) -> [(Pretrained, PathBuf); 2] {
    let folder = scratch.model("chat");
    let model = load(&LoadOptions::new(&folder));
    let gguf = scratch.path("live.gguf");
    model.export_gguf(&gguf, GgufType::F16, &()).unwrap();
    [
        (model, folder.join("model.safetensors")),
        (load(&LoadOptions::new(&gguf)), gguf),
    ]
}

/// The file's content with other weights in its second half.
fn other_weights(path: &Path) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    let half = bytes.len() / 2;
    bytes[half..].iter_mut().for_each(|byte| *byte ^= 1);
    bytes
}

fn answer(model: &Pretrained, on_text: &mut dyn FnMut(usize, &str)) -> rotary_lm::Result<Vec<u32>> {
    let config = GenerateConfig::new().with_max_tokens(12);
    let prompt = model.prompt("yes", None)?;
    Ok(model
        .generate(&[prompt], &config, on_text, &())?
        .remove(0)
        .tokens)
}

#[cfg(unix)]
#[test]
fn a_file_that_is_written_to_stops_all_work_by_name() {
    let overwrite = |path: &Path| fs::write(path, other_weights(path)).unwrap();
    let truncate = |path: &Path| fs::write(path, "").unwrap();
    let keep_time = |path: &Path| {
        let time = fs::metadata(path).unwrap().modified().unwrap();
        overwrite(path);
        let file = fs::File::options().write(true).open(path).unwrap();
        file.set_modified(time).unwrap();
    };
    for change in [&overwrite as &dyn Fn(&Path), &truncate, &keep_time] {
        let scratch = Scratch::new();
        for (model, path) in models(&scratch) {
            let words = [path.to_str().unwrap(), "changed"];
            let mut once = Some(change);
            let midway = &mut |_, _: &str| once.take().into_iter().for_each(|change| change(&path));
            assert_refused(answer(&model, midway), &words);
            assert_refused(model.decoder().log_probs(&tokens()), &words);
            assert_refused(model.save(scratch.path("saved"), None), &words);
            assert_refused(
                model.export_gguf(scratch.path("b.gguf"), GgufType::F16, &()),
                &words,
            );
            assert!(!scratch.path("saved").exists() && !scratch.path("b.gguf").exists());
        }
    }
}

#[cfg(unix)]
#[test]
fn a_file_may_be_renamed_over_or_removed() {
    let scratch = Scratch::new();
    for (model, path) in models(&scratch) {
        let expected = answer(&model, &mut |_, _| {}).unwrap();
        fs::rename(scratch.write("new", other_weights(&path)), &path).unwrap();
        assert_eq!(answer(&model, &mut |_, _| {}).unwrap(), expected);
        fs::remove_file(&path).unwrap();
        assert_eq!(answer(&model, &mut |_, _| {}).unwrap(), expected);
    }
}

/// Whether the change falls between two passes or within one, the program says so.
#[cfg(unix)]
#[test]
fn the_program_fails_with_a_message_when_its_file_is_emptied() {
    use std::io::Read;

    let scratch = Scratch::new();
    let weights = scratch.model("chat").join("model.safetensors");
    let mut command = scratch.command("generate -m chat -p yes --ignore-eos -n 100000");
    let mut child = command.spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    fs::write(weights, "").unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_says(&String::from_utf8_lossy(&output.stderr), &["changed while"]);
}

#[cfg(windows)]
#[test]
fn windows_keeps_a_file_as_it_is_until_its_model_is_dropped() {
    let scratch = Scratch::new();
    for (model, path) in models(&scratch) {
        let expected = answer(&model, &mut |_, _| {}).unwrap();
        assert!(fs::write(&path, other_weights(&path)).is_err());
        assert_eq!(answer(&model, &mut |_, _| {}).unwrap(), expected);
        drop(model);
        fs::remove_file(&path).unwrap();
    }
}
