//! A repository of the Hugging Face Hub, spelled as `huggingface_hub` spells it after `hf://`.

use std::fmt;

use percent_encoding::percent_decode_str;

const SPELLING: &str =
    "write hf://org/model or hf://datasets/org/name, and then @revision and /folder if you need them";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Model,
    Dataset,
    Space,
}

impl Kind {
    const ALL: [Self; 3] = [Self::Model, Self::Dataset, Self::Space];

    pub fn plural(self) -> &'static str {
        ["models", "datasets", "spaces"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository {
    pub kind: Kind,
    /// `org/name`. Nothing in it needs escaping in a URL.
    pub id: String,
    /// A branch, a tag or a commit.
    pub revision: Option<String>,
}

impl Repository {
    /// Also returns the path that follows.
    pub fn parse(text: &str) -> Result<(Self, &str), String> {
        let (first, rest) = first_name(text);
        if first == "buckets" {
            return Err("the Hub's buckets cannot be mounted, only its models, datasets and spaces".into());
        }
        let named = Kind::ALL.into_iter().find(|kind| kind.plural() == first);
        let text = if named.is_some() { rest } else { text };
        let (owner, rest) = first_name(text);
        // An @ further on is part of a file's name.
        let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
        let id = format!("{owner}/{name}");
        if !is_id(&id) {
            return Err(format!("{:?} is not the name of a repository; {SPELLING}", id.trim_end_matches('/')));
        }
        let mut repository = Self { kind: named.unwrap_or(Kind::Model), id, revision: None };
        let Some(rest) = rest.strip_prefix('@') else { return Ok((repository, first_name(rest).1)) };
        let (revision, path) = rest.split_at(revision_length(rest));
        let decoded = percent_decode_str(revision).decode_utf8_lossy();
        // URL parsers resolve dot segments, so such a revision would ask for something else.
        if matches!(&*decoded, "" | "." | "..") || decoded.contains(char::is_control) {
            return Err(format!("{revision:?} is not a revision; after @, write a branch, a tag or a commit"));
        }
        repository.revision = Some(decoded.into());
        Ok((repository, first_name(path).1))
    }

    /// As in the addresses of its pages and files, where only a model has no kind.
    pub fn path(&self) -> String {
        if self.kind == Kind::Model { self.id.clone() } else { format!("{}/{}", self.kind.plural(), self.id) }
    }
}

pub fn is_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

fn first_name(text: &str) -> (&str, &str) {
    text.split_once('/').unwrap_or((text, ""))
}

/// A revision ends at a slash, except for the two kinds of refs that the Hub makes itself.
fn revision_length(text: &str) -> usize {
    let start = ["refs/pr/", "refs/convert/"].into_iter().find(|start| text.starts_with(start)).map_or(0, str::len);
    start + first_name(&text[start..]).0.len()
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Without its kind, a model of an owner named like a kind would be read back as something else.
        let owner = first_name(&self.id).0;
        if self.kind == Kind::Model && (owner == "buckets" || Kind::ALL.iter().any(|kind| kind.plural() == owner)) {
            f.write_str("models/")?;
        }
        f.write_str(&self.path())?;
        let Some(revision) = &self.revision else { return Ok(()) };
        let revision = revision.replace('%', "%25");
        if revision_length(&revision) == revision.len() {
            write!(f, "@{revision}")
        } else {
            write!(f, "@{}", revision.replace('/', "%2F"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_read_and_is_read_back_the_same() {
        let cases = [
            ("org/model", "org/model", None, ""),
            ("models/org/model/", "org/model", None, ""),
            ("models/datasets/model", "datasets/model", None, ""),
            ("org/model/onnx/a@2", "org/model", None, "onnx/a@2"),
            ("org/model@v1.0/onnx", "org/model", Some("v1.0"), "onnx"),
            ("spaces/org/app@refs/pr/12", "spaces/org/app", Some("refs/pr/12"), ""),
            (
                "datasets/org/a@refs/convert/parquet/en/train",
                "datasets/org/a",
                Some("refs/convert/parquet"),
                "en/train",
            ),
            ("datasets/org/a@refs%2Fpr%2F1/en", "datasets/org/a", Some("refs/pr/1"), "en"),
            ("org/model@team%2F100%25/en", "org/model", Some("team/100%"), "en"),
        ];
        for (text, path, revision, folder) in cases {
            let (repository, rest) = Repository::parse(text).unwrap();
            assert_eq!((repository.path().as_str(), repository.revision.as_deref(), rest), (path, revision, folder));
            assert_eq!(Repository::parse(&repository.to_string()), Ok((repository.clone(), "")), "{text}");
        }
    }

    #[test]
    fn mistakes_are_refused() {
        for text in
            ["", "gpt2", "gpt2@main/a", "datasets/squad", "org/..", "org/a?b", "org/a@", "org/a@%2E%2E", "buckets/a/b"]
        {
            assert!(Repository::parse(text).is_err(), "{text}");
        }
    }
}
