//! What a file's name and first bytes say about it: whether it is lines of text, or a document that is useless in part.

/// Of each write, this much is looked at.
const SAMPLE: usize = 16 << 10;
/// Text may hold a stray control byte, up to one in this many. Random bytes have one in ten.
const BYTES_PER_ODDITY: u64 = 32;
/// A JSON value that is still open after this many bytes is no line of a log.
const LONGEST_JSON_LINE: u64 = 1 << 20;

const LOG_EXTENSIONS: [&str; 5] = ["log", "out", "err", "stdout", "stderr"];
const TABLE_EXTENSIONS: [&str; 4] = ["csv", "tsv", "jsonl", "ndjson"];
const DOCUMENT_EXTENSIONS: [&str; 24] = [
    "json",
    "yaml",
    "yml",
    "toml",
    "xml",
    "ini",
    "cfg",
    "conf",
    "gin",
    "pbtxt",
    "py",
    "sh",
    "ipynb",
    "html",
    "svg",
    "pt",
    "pth",
    "ckpt",
    "bin",
    "safetensors",
    "pkl",
    "npy",
    "tmp",
    "part",
];

/// Whether a file of this name tells its readers that the files before it are all there.
pub fn is_marker(name: &str) -> bool {
    const NAMES: [&str; 8] =
        ["_SUCCESS", "_DONE", "_metadata", ".metadata", "latest", "index.json", "manifest.json", "commit_success.txt"];
    const ENDINGS: [&str; 3] = [".index.json", ".done", ".complete"];
    NAMES.contains(&name) || ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// The folder that this key declares to be complete, if it is a marker's.
pub fn marked_folder(key: &str) -> Option<&str> {
    let folder = feedfs_store::folder_of(key);
    is_marker(&key[folder.len()..]).then_some(folder)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Name {
    Log,
    /// TensorBoard's log, which is binary.
    Events,
    /// Rows, which some programs add as they go, and others write all at once.
    Table,
    Document,
    Other,
}

impl Name {
    pub fn of(name: &str) -> Self {
        let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
        let is_one_of = |extensions: &[&str]| extensions.iter().any(|known| extension.eq_ignore_ascii_case(known));
        if name.contains("tfevents") {
            Self::Events
        } else if is_one_of(&DOCUMENT_EXTENSIONS) {
            Self::Document
        } else if is_one_of(&LOG_EXTENSIONS) || name.contains(".log.") {
            Self::Log
        } else if is_one_of(&TABLE_EXTENSIONS) {
            Self::Table
        } else {
            Self::Other
        }
    }
}

/// How the text begins. Only brackets and strings are followed, since Python also writes `NaN`, which no parser takes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Shape {
    #[default]
    Empty,
    /// Inside its first bracket.
    OpenValue,
    /// One bracketed value, and nothing after it.
    OneValue,
    /// That value is followed by another, as in JSON Lines.
    Values,
    /// Anything else, such as `[INFO] started`.
    Prose,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Quoting {
    #[default]
    Outside,
    Inside,
    Escaped,
}

#[derive(Clone, Default)]
pub struct Text {
    sampled: u64,
    oddities: u64,
    has_line_end: bool,
    shape: Shape,
    followed: u64,
    depth: u64,
    quoting: Quoting,
    first_value_spans_lines: bool,
}

fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

impl Text {
    /// Takes the next bytes of the file.
    pub fn add(&mut self, bytes: &[u8]) {
        let sample = &bytes[..bytes.len().min(SAMPLE)];
        // Bells, backspaces and escapes are what progress bars and colours are made of.
        let is_odd = |byte: &&u8| matches!(byte, 0..=6 | 14..=26 | 28..=31);
        self.sampled += sample.len() as u64;
        self.oddities += sample.iter().filter(is_odd).count() as u64;
        if !self.has_line_end {
            self.has_line_end = sample.iter().chain(bytes.last()).any(is_line_end);
        }
        for byte in bytes {
            if matches!(self.shape, Shape::Values | Shape::Prose) || self.followed > LONGEST_JSON_LINE {
                break;
            }
            self.followed += 1;
            self.follow(*byte);
        }
    }

    fn follow(&mut self, byte: u8) {
        let opens = matches!(byte, b'{' | b'[');
        match self.shape {
            Shape::Empty | Shape::OneValue if byte.is_ascii_whitespace() => {}
            // The mark that some Windows programs put first.
            Shape::Empty if "\u{feff}".as_bytes().contains(&byte) => {}
            Shape::Empty if opens => {
                self.shape = Shape::OpenValue;
                self.depth = 1;
            }
            Shape::OneValue if opens => self.shape = Shape::Values,
            Shape::OpenValue => self.follow_value(byte),
            _ => self.shape = Shape::Prose,
        }
    }

    fn follow_value(&mut self, byte: u8) {
        match (self.quoting, byte) {
            // No string of JSON holds a raw line end.
            (Quoting::Inside, b'\n') => self.shape = Shape::Prose,
            (Quoting::Inside, b'\\') => self.quoting = Quoting::Escaped,
            (Quoting::Inside, b'"') => self.quoting = Quoting::Outside,
            (Quoting::Escaped, _) | (Quoting::Outside, b'"') => self.quoting = Quoting::Inside,
            (Quoting::Outside, b'{' | b'[') => self.depth += 1,
            (Quoting::Outside, b'}' | b']') => self.depth -= 1,
            (Quoting::Outside, b'\n') => self.first_value_spans_lines = true,
            _ => {}
        }
        if self.depth == 0 {
            self.shape = Shape::OneValue;
        }
    }

    /// One odd byte says little of a short file.
    pub fn may_be_text(&self) -> bool {
        self.oddities <= 1 || self.is_text()
    }

    fn is_text(&self) -> bool {
        self.sampled > 0 && self.oddities * BYTES_PER_ODDITY <= self.sampled
    }

    /// Whether it has a whole line, and is not one JSON document.
    pub fn is_lines(&self) -> bool {
        let is_document = match self.shape {
            Shape::OpenValue => true,
            Shape::OneValue => self.first_value_spans_lines,
            Shape::Empty | Shape::Values | Shape::Prose => false,
        };
        self.is_text() && self.has_line_end && !is_document
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }
}
