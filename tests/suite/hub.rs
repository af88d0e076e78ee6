//! The hub client, against a mock hub and a mock file store on the loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

use crate::program::*;
use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy)]
enum Fault {
    Status(u16),
    /// The connection closes half way through the body.
    Drop,
    /// A body of the right length with a wrong byte.
    Corrupt,
    /// A 429 that gives its wait as the hub does.
    RateLimit,
}

#[derive(Default)]
struct Record {
    /// What happens to the next downloads of the weights, last first.
    faults: Vec<Fault>,
    /// A proxy in between answers 404 for the template, and drops the lengths of small files.
    bad_proxy: bool,
    /// The head of each request, in lower case.
    requests: Vec<String>,
}

struct Mock {
    scratch: Scratch,
    address: String,
    record: Arc<Mutex<Record>>,
}

impl Mock {
    fn new(faults: &[Fault]) -> Self {
        let scratch = Scratch::new();
        let record = Arc::new(Mutex::new(Record {
            faults: faults.into(),
            ..Record::default()
        }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [address, store] = listeners
            .each_ref()
            .map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let files = scratch.model("chat");
        for listener in listeners {
            let files = files.clone();
            let store = store.clone();
            let record = record.clone();
            std::thread::spawn(move || {
                listener
                    .incoming()
                    .flatten()
                    .for_each(|client| serve(client, &files, &store, &record))
            });
        }
        Self {
            scratch,
            address,
            record,
        }
    }

    fn start(&self, model: &str) -> Child {
        self.command(model).spawn().unwrap()
    }

    fn command(&self, model: &str) -> Command {
        let mut command = self.scratch.command(&format!(
            "generate -p yes -n 12 --compute f32 --json -m {model}"
        ));
        command
            .env_remove("HF_HUB_OFFLINE")
            .env("HF_ENDPOINT", &self.address)
            .env("HF_TOKEN", "mock-token");
        command
            .env("NO_PROXY", "127.0.0.1")
            .env("no_proxy", "127.0.0.1");
        command
    }

    fn requests(&self, start: &str) -> Vec<String> {
        self.record
            .lock()
            .unwrap()
            .requests
            .iter()
            .filter(|head| head.starts_with(start))
            .cloned()
            .collect()
    }

    fn cache(&self, name: &str) -> PathBuf {
        self.scratch
            .path("hub home/hub/models--mock--chat")
            .join(name)
    }
}

/// Small files come from the hub itself. For the weights it redirects to the store, as the real one
/// does.
fn serve(mut client: TcpStream, files: &std::path::Path, store: &str, record: &Mutex<Record>) {
    let lines = BufReader::new(&client)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty());
    let head = lines.collect::<Vec<_>>().join("\n").to_lowercase();
    let path = head.split(' ').nth(1).unwrap_or_default();
    let name = path.rsplit('/').next().unwrap_or_default();
    let mut record = record.lock().unwrap();
    record.requests.push(head.clone());
    let refusal = |status, code: &str| (status, format!("x-error-code: {code}\r\n"), Vec::new());
    let mut fault = None;
    let (status, headers, mut body) = match (path.split('/').nth(2), fs::read(files.join(name))) {
        _ if head.contains("bearer expired") => (401, String::new(), Vec::new()),
        (Some("gated"), _) => refusal(403, "GatedRepo"),
        (Some("missing"), _) => refusal(401, "RepoNotFound"),
        _ if path.contains("/resolve/v9/") => refusal(404, "RevisionNotFound"),
        _ if record.bad_proxy && name == "chat_template.jinja" => (404, String::new(), Vec::new()),
        (_, Err(_)) => refusal(404, &format!("EntryNotFound\r\nx-repo-commit: {COMMIT}")),
        (_, Ok(content)) if path.starts_with("/store/") => {
            let from = head
                .split("range: bytes=")
                .nth(1)
                .map_or(0, |rest| rest.split('-').next().unwrap().parse().unwrap());
            fault = record.faults.pop();
            match fault {
                Some(Fault::Status(status)) => (status, "retry-after: 0\r\n".into(), Vec::new()),
                Some(Fault::RateLimit) => (
                    429,
                    "ratelimit: \"resolvers\";r=0;t=0\r\n".into(),
                    Vec::new(),
                ),
                _ => (
                    206,
                    format!("content-range: bytes {from}-{}/*\r\n", content.len() - 1),
                    content[from..].to_vec(),
                ),
            }
        }
        (_, Ok(content)) => {
            let hash = Sha256::digest(&content);
            let size = content.len();
            let commit = format!("x-repo-commit: {COMMIT}\r\n");
            let linked = format!(
                "x-linked-etag: \"{hash:x}\"\r\nx-linked-size: {size}\r\nlocation: {store}/store/{name}\r\n"
            );
            match name {
                "model.safetensors" => (302, commit + &linked, Vec::new()),
                _ => (200, format!("{commit}etag: \"{hash:.40x}\"\r\n"), content),
            }
        }
    };
    let mut length = format!("content-length: {}\r\n", body.len());
    if record.bad_proxy && status == 200 {
        length.clear();
    }
    let _ = write!(
        client,
        "HTTP/1.1 {status} X\r\nconnection: close\r\n{length}{headers}\r\n"
    );
    match fault {
        _ if head.starts_with("head") => body.clear(),
        Some(Fault::Drop) => body.truncate(body.len() / 2),
        Some(Fault::Corrupt) => *body.last_mut().unwrap() ^= 1,
        _ => {}
    }
    let _ = client.write_all(&body);
}

fn assert_answers(outcome: Outcome) {
    assert_eq!(
        outcome.json()["tokens"],
        cases("answers.jsonl")[0]["tokens"]
    );
}

#[test]
fn an_expired_token_does_not_keep_a_public_model_away() {
    let mock = Mock::new(&[]);
    let run = |model: &str| {
        let mut command = mock.command(model);
        Outcome::of(command.env("HF_TOKEN", "expired").spawn().unwrap())
    };
    assert_answers(run("mock/chat"));
    let requests = mock.requests("");
    let with_token = requests.iter().filter(|head| head.contains("expired"));
    assert_eq!(with_token.count(), 1);
    run("mock/missing").refused(&["not found", "may have expired"]);
}

#[test]
fn passing_faults_are_retried_and_the_token_stays_with_the_hub() {
    let mock = Mock::new(&[Fault::Status(503), Fault::Drop, Fault::Status(429)]);
    assert_answers(Outcome::of(
        mock.start("https://huggingface.co/mock/chat/tree/main"),
    ));
    let downloads = mock.requests("get /store/");
    assert!(
        downloads.len() == 4 && downloads[3].contains("range: bytes="),
        "{downloads:?}"
    );
    assert!(downloads.iter().all(|head| !head.contains("mock-token")));
    assert!(
        mock.requests("head /mock/")
            .iter()
            .all(|head| head.contains("authorization: bearer mock-token"))
    );

    let before = mock.requests("").len();
    assert_answers(Outcome::of(mock.start("mock/chat")));
    assert_eq!(
        mock.requests("").len(),
        before,
        "a cached model needs no request"
    );
}

#[test]
fn a_template_for_tools_is_fetched_with_the_tokenizer() {
    let mock = Mock::new(&[]);
    // The mock finds a file by the last part of its path.
    mock.scratch.write("chat/tool_use.jinja", "{{ tools }}");
    assert_answers(Outcome::of(mock.start("mock/chat")));
    let path = format!("snapshots/{COMMIT}/additional_chat_templates/tool_use.jinja");
    assert_eq!(fs::read(mock.cache(&path)).unwrap(), b"{{ tools }}");
}

#[test]
fn a_gguf_file_is_fetched_alone_by_its_name_or_its_address() {
    let mock = Mock::new(&[]);
    mock.scratch.run("export -m chat --out chat/f16.gguf").ok();
    for name in [
        "mock/chat/f16.gguf",
        "https://huggingface.co/mock/chat/resolve/main/f16.gguf?download=true",
    ] {
        assert_answers(Outcome::of(mock.start(name)));
    }
    let requests = mock.requests("");
    assert!(
        requests.iter().all(|head| head.contains("/f16.gguf ")),
        "{requests:?}"
    );
    assert_eq!(mock.requests("get").len(), 1);
    Outcome::of(mock.start("mock/chat/q9.gguf")).refused(&["no q9.gguf"]);
}

#[test]
fn a_partial_or_damaged_download_never_passes_for_a_whole_one() {
    let mock = Mock::new(&[
        Fault::Drop,
        Fault::Drop,
        Fault::Drop,
        Fault::Corrupt,
        Fault::Corrupt,
        Fault::Drop,
    ]);
    Outcome::of(mock.start("mock/chat")).refused(&["cannot get model.safetensors"]);
    mock.scratch
        .run("generate -m mock/chat -p yes")
        .refused(&["not cached"]);
    assert_answers(Outcome::of(mock.start("mock/chat")));
}

#[test]
fn two_processes_fetch_one_model_once() {
    let mock = Mock::new(&[Fault::Drop]);
    [mock.start("mock/chat"), mock.start("mock/chat")]
        .map(Outcome::of)
        .into_iter()
        .for_each(assert_answers);
    assert_eq!(mock.requests("get /store/").len(), 2);
}

#[test]
fn each_refusal_has_its_own_message() {
    let mock = Mock::new(&[]);
    Outcome::of(mock.start("mock/gated")).refused(&["is gated", "HF_TOKEN"]);
    Outcome::of(mock.start("mock/missing")).refused(&["not found on the hub"]);
    Outcome::of(mock.start("mock/chat --revision v9")).refused(&["no revision \"v9\""]);
}

#[cfg(unix)]
#[test]
fn the_cache_has_the_python_clients_layout_and_an_adapter_records_the_commit() {
    let mock = Mock::new(&[]);
    assert_answers(Outcome::of(mock.start("mock/chat")));
    assert_eq!(fs::read_to_string(mock.cache("refs/main")).unwrap(), COMMIT);
    let hash = Sha256::digest(fs::read(fixture("models/chat/model.safetensors")).unwrap());
    let link = fs::read_link(mock.cache(&format!("snapshots/{COMMIT}/model.safetensors"))).unwrap();
    assert_eq!(link, PathBuf::from(format!("../../blobs/{hash:x}")));

    // The Python client leaves no marks for files that it was never asked for.
    fs::remove_dir_all(mock.cache(".no_exist")).unwrap();
    mock.scratch.write("a.txt", "say yes");
    mock.scratch
        .run("finetune -m mock/chat --data a.txt --steps 1 --out out")
        .ok();
    let config = read_json(mock.scratch.path("out/adapter_config.json"));
    assert!(config["base_model_name_or_path"] == "mock/chat" && config["revision"] == COMMIT);
}

#[test]
fn a_download_waits_out_a_rate_limit_and_goes_on_while_it_makes_progress() {
    let mock = Mock::new(&[[Fault::Drop; 7].as_slice(), &[Fault::RateLimit]].concat());
    let outcome = Outcome::of(mock.start("mock/chat"));
    assert_says(&outcome.stderr, &["HTTP 429; waiting 1.0 s"]);
    assert_answers(outcome);
}

#[test]
fn only_the_hub_itself_can_say_that_a_file_is_absent() {
    let mock = Mock::new(&[]);
    let mark = mock.cache(&format!(".no_exist/{COMMIT}/chat_template.jinja"));
    mock.record.lock().unwrap().bad_proxy = true;
    let outcome = Outcome::of(mock.start("mock/chat")).ok();
    assert_says(&outcome.stderr, &["going on without chat_template.jinja"]);
    assert!(!mark.exists());

    mock.record.lock().unwrap().bad_proxy = false;
    fs::write(&mark, "").unwrap();
    assert_answers(Outcome::of(mock.start("mock/chat --refresh")));
    assert!(!mark.exists());
}

#[cfg(unix)]
#[test]
fn the_environment_is_read_as_the_python_client_reads_it() {
    let mock = Mock::new(&[]);
    let mut command = mock.command("https://huggingface.co/mock/chat/tree/refs%2Fpr%2F1");
    command
        .env("HOME", mock.scratch.path("me"))
        .env("HF_HOME", "~/$PLACE")
        .env("PLACE", "hf");
    assert_answers(Outcome::of(
        command
            .env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
            .spawn()
            .unwrap(),
    ));
    assert!(
        mock.scratch
            .path("me/hf/hub/models--mock--chat/refs/refs/pr/1")
            .exists()
    );
    assert_eq!(
        mock.requests("head /mock/chat/resolve/refs%2fpr%2f1/")
            .len(),
        1
    );
    assert!(
        mock.requests("")
            .iter()
            .all(|head| !head.contains("mock-token"))
    );
}

#[test]
fn a_proxy_is_never_bypassed() {
    let mock = Mock::new(&[]);
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let start = |address: &str| {
        let mut command = mock.command("mock/chat");
        for name in [
            "NO_PROXY",
            "no_proxy",
            "HTTP_PROXY",
            "http_proxy",
            "all_proxy",
        ] {
            command.env_remove(name);
        }
        command.env("ALL_PROXY", address).spawn().unwrap()
    };
    // Windows ignores the case of a variable's name, so the lower case is found first.
    let name = if cfg!(windows) {
        "all_proxy"
    } else {
        "ALL_PROXY"
    };
    Outcome::of(start("gopher://127.0.0.1:1")).refused(&[name]);

    let mut child = start(&format!("socks5://{}", proxy.local_addr().unwrap()));
    let mut version = [0];
    std::io::Read::read_exact(&mut proxy.accept().unwrap().0, &mut version).unwrap();
    child.kill().and(child.wait()).unwrap();
    assert_eq!(version, [5]);
    assert!(mock.requests("").is_empty());
}
