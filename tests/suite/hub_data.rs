//! Data sets from a mock hub on the loopback. It answers as huggingface.co/docs/hub/api says.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::program::*;
use crate::support::*;

const MAIN: &str = "0123456789abcdef0123456789abcdef01234567";
const CONVERTED: &str = "89abcdef0123456789abcdef0123456789abcdef";

/// The card and the files of a repository, on its main branch or on that of the hub's conversion.
fn repository(name: &str, converted: bool) -> Option<(Value, Vec<String>)> {
    if let Some(index) = name.strip_prefix("layout-").filter(|_| !converted) {
        let layout = &cases("layouts.jsonl")[index.parse::<usize>().unwrap()];
        return Some((json!(null), list(&layout["files"])));
    }
    let configs = json!({"configs": [
        {"config_name": "en", "data_files": [
            {"split": "train", "path": "en/a-*"},
            {"split": "validation", "path": ["en/b.csv"]},
            {"split": "test", "path": "en/c.*"},
        ]},
        {"config_name": "fr", "data_files": "fr/**.parquet"},
    ]});
    let carded = &[
        "README.md",
        "en/a-1.csv",
        "en/a-2.csv",
        "en/b.csv",
        "en/c.csv",
        "fr/x/y.parquet",
    ];
    let (card, files): (_, &[&str]) = match (name, converted) {
        ("carded", false) => (configs, carded),
        ("bare", false) => (
            json!(null),
            &[
                ".gitattributes",
                "README.md",
                "../train-evil.csv",
                "Test.csv",
                "Train.csv",
            ],
        ),
        ("packed" | "private", false) => (json!({}), &["train.jsonl.xz", "notes.txt"]),
        ("packed", true) => (json!({}), &["default/partial-train/0000.parquet"]),
        _ => return None,
    };
    Some((card, files.iter().map(|&file| file.to_owned()).collect()))
}

/// A table's one prompt is its own name.
fn content(file: &str) -> Vec<u8> {
    if file.ends_with(".parquet") {
        return fs::read(fixture("tables/snappy.parquet")).unwrap();
    }
    let table = if file.contains(".json") {
        json!({"prompt": file, "completion": "yes"}).to_string()
    } else {
        format!("prompt,completion\n{file},yes\n")
    };
    if !file.ends_with(".gz") {
        return table.into();
    }
    let mut encoder = GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(table.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn reply(path: &str) -> (u16, String, Vec<u8>) {
    let refusal = |status, code: &str| (status, format!("x-error-code: {code}\r\n"), Vec::new());
    let parts = Vec::from_iter(path.split('/').skip(1));
    let (name, revision, file) = match parts[..] {
        ["api", "datasets", "mock", name, "revision", revision] => (name, revision, None),
        ["datasets", "mock", name, "resolve", revision, ref file @ ..] => {
            (name, revision, Some(file.join("/").replace("%20", " ")))
        }
        _ => return (404, String::new(), Vec::new()),
    };
    let converted = [CONVERTED, "refs%2Fconvert%2Fparquet"].contains(&revision);
    let commit = if converted { CONVERTED } else { MAIN };
    match (repository(name, converted), file) {
        _ if name == "gated" => refusal(403, "GatedRepo"),
        (None, _) if converted => refusal(404, "RevisionNotFound"),
        (None, _) => refusal(401, "RepoNotFound"),
        (Some((card, files)), None) => {
            let siblings = Vec::from_iter(files.iter().map(|file| json!({"rfilename": file})));
            let info = json!({"id": name, "sha": commit, "cardData": card, "siblings": siblings});
            (200, String::new(), info.to_string().into())
        }
        (Some((_, files)), Some(file)) => {
            assert!(files.contains(&file) && revision == commit, "{path}");
            let body = content(&file);
            let etag = Sha256::digest(&body);
            (
                200,
                format!("x-repo-commit: {commit}\r\netag: \"{etag:x}\"\r\n"),
                body,
            )
        }
    }
}

fn serve(mut client: TcpStream, requests: &Mutex<Vec<String>>) {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let words = Vec::from_iter(head[0].split(' '));
    requests.lock().unwrap().push(words[1].to_owned());
    let (status, headers, body) = reply(words[1]);
    let length = body.len();
    let _ = write!(
        client,
        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n"
    );
    if words[0] == "GET" {
        let _ = client.write_all(&body);
    }
}

struct Mock {
    scratch: Scratch,
    address: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    fn new() -> Self {
        let scratch = Scratch::new();
        scratch.model("chat");
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let requests = Arc::new(Mutex::new(Vec::new()));
        let log = requests.clone();
        std::thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|client| serve(client, &log))
        });
        Self {
            scratch,
            address,
            requests,
        }
    }

    fn run(&self, line: &str) -> Outcome {
        let mut command = self.scratch.command(line);
        command
            .env_remove("HF_HUB_OFFLINE")
            .env("HF_ENDPOINT", &self.address);
        command
            .env("NO_PROXY", "127.0.0.1")
            .env("no_proxy", "127.0.0.1");
        Outcome::of(command.spawn().unwrap())
    }

    fn prompts(&self, data: &str) -> Vec<String> {
        let found = self
            .run(&format!("generate -m chat -n 1 --json --prompts {data}"))
            .json();
        let results = found["results"].as_array().unwrap().iter();
        results
            .map(|answer| text(&answer["prompt"]).to_owned())
            .collect()
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

#[test]
fn training_fetches_its_two_splits_into_the_shared_cache_once() {
    let mock = Mock::new();
    let line = "finetune -m chat --data hf:mock/carded/en --out out --dry-run";
    let notes = mock.run(line).ok().stderr;
    assert_says(
        &notes,
        &["data: read 2 records", "validation data: read 1 records"],
    );
    assert!(
        !mock
            .take_requests()
            .iter()
            .any(|path| path.contains("c.csv") || path.contains("fr/"))
    );
    let cache = mock.scratch.path("hub home/hub/datasets--mock--carded");
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), MAIN);
    assert_eq!(
        fs::read(cache.join(format!("snapshots/{MAIN}/en/b.csv"))).unwrap(),
        content("en/b.csv")
    );

    mock.run(line).ok();
    mock.run(&format!("{line} --offline")).ok();
    assert_eq!(mock.take_requests(), [""; 0]);
    mock.run(&format!("{line} --refresh")).ok();
    assert_eq!(
        mock.take_requests(),
        ["/api/datasets/mock/carded/revision/main"]
    );
    mock.run("evaluate -m chat --data hf:mock/carded/en --offline")
        .refused(&["en/c.csv", "offline"]);
}

#[test]
fn subsets_and_splits_come_from_the_card_the_names_or_the_conversion() {
    let mock = Mock::new();
    assert_eq!(mock.prompts("hf:mock/carded/en"), ["en/c.csv"]);
    assert_eq!(
        mock.prompts("hf:mock/carded/en:train"),
        ["en/a-1.csv", "en/a-2.csv"]
    );
    assert_eq!(mock.prompts("hf://datasets/mock/bare"), ["Test.csv"]);
    assert_eq!(
        mock.prompts(&format!("hf:mock/bare:train@{MAIN}")),
        ["Train.csv"]
    );
    assert_eq!(mock.prompts("hf:mock/bare/Train.csv"), ["Train.csv"]);
    for data in [
        "hf:mock/carded/fr",
        "hf:mock/packed:partial-train",
        "hf:mock/packed:partial-train --offline",
    ] {
        let line = format!("perplexity -m chat --max-windows 2 --data {data}");
        assert_says(&mock.run(&line).ok().stderr, &["2 records (messages)"]);
    }
}

#[test]
fn files_without_a_card_make_the_splits_that_datasets_finds() {
    let mock = Mock::new();
    for (index, layout) in cases("layouts.jsonl").iter().enumerate() {
        let splits = layout["splits"].as_object().unwrap();
        for (split, files) in splits {
            let found = mock.prompts(&format!("hf:mock/layout-{index}:{split}"));
            assert_eq!(json!(found), *files, "{layout}");
        }
        let line = format!("perplexity -m chat --data hf:mock/layout-{index}:none");
        let message = mock.run(&line).stderr;
        let (_, names) = message.split_once("it has ").unwrap();
        assert_eq!(names.split(", ").count(), splits.len(), "{message}");
    }
}

#[test]
fn each_refusal_names_the_way_out() {
    let mock = Mock::new();
    for (data, words) in [
        ("mock/carded", &["name a subset", "en, fr"][..]),
        ("mock/carded/de", &["no subset \"de\"", "en, fr"]),
        (
            "mock/carded/en:dev",
            &["no split \"dev\"", "train, validation, test"],
        ),
        (
            "mock/gated",
            &["huggingface.co/datasets/mock/gated", "HF_TOKEN"],
        ),
        ("mock/packed:train", &["only their start", ":partial-train"]),
        ("mock/layout-0", &["name a split or a file", "it has test"]),
        ("mock/absent", &["not found on the hub"]),
        ("mock/private", &["no conversion to Parquet"]),
        ("mock/bare --offline", &["not cached"]),
        ("mock", &["hf:OWNER/NAME"]),
        ("mock/bare@../x", &["hf:OWNER/NAME"]),
    ] {
        mock.run(&format!("finetune -m chat --out out --data hf:{data}"))
            .refused(words);
    }
}
