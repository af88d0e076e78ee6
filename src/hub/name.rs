//! The names of repositories, as people type or paste them.

use percent_encoding::percent_decode_str;

/// The path of an address on the hub, without its query.
fn address_path(text: &str) -> Option<&str> {
    let bare = text
        .trim()
        .trim_start_matches("https://")
        .trim_start_matches("http://")
        .trim_start_matches("www.");
    let path = ["huggingface.co/", "hf.co/"]
        .iter()
        .find_map(|host| bare.strip_prefix(host))?;
    path.split(['?', '#']).next()
}

/// Splits `owner/name/file.gguf`, or that file's address, into the repository's name or address and
/// the file's path in it.
pub(crate) fn parse_gguf_name(text: &str) -> Option<(String, String)> {
    let address = address_path(text);
    let parts: Vec<&str> = address.unwrap_or(text).split('/').collect();
    let before_file = match parts[..] {
        [_, _, "blob" | "resolve", "refs", ..] if address.is_some() => 6,
        [_, _, "blob" | "resolve", ..] if address.is_some() => 4,
        _ => 2,
    };
    let (repo, file) = parts.split_at_checked(before_file)?;
    let mut repo = repo.join("/");
    let mut file = file.join("/");
    if address.is_some() {
        repo = format!("hf.co/{repo}");
        file = percent_decode_str(&file).decode_utf8_lossy().into_owned();
    }
    let is_file = file.to_lowercase().ends_with(".gguf") && crate::files::stays_inside(&file);
    (is_file && parse_hub_name(&repo).is_some()).then_some((repo, file))
}

/// `owner/name`, and the revision if an address holds one.
pub(crate) fn parse_hub_name(text: &str) -> Option<(String, Option<String>)> {
    let address = address_path(text);
    let parts: Vec<&str> = address.unwrap_or(text).split('/').collect();
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let [owner, name, rest @ ..] = &parts[..] else {
        return None;
    };
    let revision = match rest {
        [_, ..] if address.is_none() => return None,
        ["tree" | "blob" | "resolve", "refs", kind, number, ..] => {
            Some(format!("refs/{kind}/{number}"))
        }
        ["tree" | "blob" | "resolve" | "commit", revision, ..] => Some(revision.to_string()),
        _ => None,
    };
    (valid(owner) && valid(name)).then(|| (format!("{owner}/{name}"), revision))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gguf_files_by_name_and_by_address() {
        for (text, revision, file) in [
            ("a/b/c.gguf", None, "c.gguf"),
            ("a/b/q4/c.GGUF", None, "q4/c.GGUF"),
            (
                "https://huggingface.co/a/b/blob/v2/c%20d.gguf",
                Some("v2"),
                "c d.gguf",
            ),
            (
                "hf.co/a/b/resolve/refs/pr/1/c.gguf?download=true",
                Some("refs/pr/1"),
                "c.gguf",
            ),
        ] {
            let (repo, found) = parse_gguf_name(text).unwrap();
            let expected = ("a/b".to_owned(), revision.map(str::to_owned));
            assert_eq!((parse_hub_name(&repo), &*found), (Some(expected), file));
        }
        for text in [
            "a/b",
            "a/b.gguf",
            "./a/b.gguf",
            "a/b/../c.gguf",
            "hf.co/a/b/blob/v/%2E%2E/c.gguf",
        ] {
            assert_eq!(parse_gguf_name(text), None, "{text}");
        }
    }

    #[test]
    fn names_and_pasted_addresses() {
        for text in [
            "a/b",
            "https://huggingface.co/a/b",
            "huggingface.co/a/b/",
            "https://hf.co/a/b?library=x",
        ] {
            assert_eq!(
                parse_hub_name(text),
                Some(("a/b".to_owned(), None)),
                "{text}"
            );
        }
        let blob = "https://huggingface.co/a/b/blob/v2/config.json";
        assert_eq!(
            parse_hub_name(blob),
            Some(("a/b".to_owned(), Some("v2".to_owned())))
        );
        for text in [
            "a",
            "./a",
            "../a",
            "/a/b",
            "a/b/c",
            "a b/c",
            "https://example.org/a/b",
        ] {
            assert_eq!(parse_hub_name(text), None, "{text}");
        }
    }
}
