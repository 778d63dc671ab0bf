//! The user's token, found where `huggingface_hub` finds it.

use std::io::ErrorKind;
use std::path::PathBuf;

use http::HeaderValue;
use parking_lot::Mutex;

use crate::{Error, FileKind, Options, Result, read_text, web};

const VARIABLES: [&str; 2] = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"];
const DISABLING: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

pub struct Token {
    /// Where it came from or why there is none, in words.
    pub origin: String,
    /// The file that it came from, which logging in again replaces.
    file: Option<PathBuf>,
    header: Mutex<Option<HeaderValue>>,
}

impl Token {
    pub fn find(options: &Options) -> Result<Self> {
        let none = |origin: String| Ok(Self { origin, file: None, header: Mutex::default() });
        if options.anonymous {
            return none(web::ANONYMOUS.into());
        }
        let disabling = options.variable(&[DISABLING]).unwrap_or("").to_uppercase();
        if matches!(disabling.as_str(), "1" | "ON" | "YES" | "TRUE") {
            return none(format!("none, as {DISABLING} asks"));
        }
        for name in VARIABLES {
            if let Some(header) = header(options.variable(&[name]).unwrap_or(""), name)? {
                return Ok(Self { origin: name.into(), file: None, header: Some(header).into() });
            }
        }
        let file = file(options);
        let Some(header) = read(&file)? else {
            return none(format!("none, as neither HF_TOKEN nor {} holds a token", file.display()));
        };
        Ok(Self { origin: file.display().to_string(), file: Some(file), header: Some(header).into() })
    }

    /// The value of `Authorization`.
    pub fn header(&self) -> Option<HeaderValue> {
        self.header.lock().clone()
    }

    /// Tells one token from another, and does not give it away.
    pub fn identity(&self) -> String {
        let digest = |header: HeaderValue| hex::encode(blake3::derive_key("feedfs hub identity", header.as_bytes()));
        self.header().map_or("anonymous".into(), digest)
    }

    /// The Hub has turned `used` down. Returns whether the next request will have another token.
    pub async fn rejected(&self, used: Option<&HeaderValue>) -> bool {
        if let Some(file) = self.file.clone()
            && let Ok(Some(header)) = crate::blocking(move || read(&file)).await
        {
            *self.header.lock() = Some(header);
        }
        self.header().as_ref() != used
    }
}

fn file(options: &Options) -> PathBuf {
    let cache = options.variable(&["XDG_CACHE_HOME"]).unwrap_or("~/.cache");
    let folder = options.variable(&["HF_HOME"]).map_or(format!("{cache}/huggingface"), String::from);
    let path = options.variable(&["HF_TOKEN_PATH"]).map_or(format!("{folder}/token"), String::from);
    let home = || options.home()?.into_os_string().into_string().ok();
    let path = shellexpand::full_with_context_no_errors(&path, home, |name| options.environment.get(name));
    // A daemon leaves its working folder, and may read the file again afterwards.
    std::path::absolute(&*path).unwrap_or_else(|_| path.as_ref().into())
}

fn read(file: &std::path::Path) -> Result<Option<HeaderValue>> {
    match read_text(file, FileKind::Settings) {
        Ok(text) => header(&text, &file.display().to_string()),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(Error::Refused(format!("{error}; to go without the Hub's token, pass --no-sign-request"))),
    }
}

/// None if the text is blank. An error does not repeat it.
fn header(text: &str, origin: &str) -> Result<Option<HeaderValue>> {
    let token = text.trim();
    if token.is_empty() {
        return Ok(None);
    }
    // The signs that RFC 6750 allows in a bearer token.
    if !token.chars().all(|c| c.is_ascii_alphanumeric() || "-._~+/=".contains(c)) {
        return Err(Error::Refused(format!("{origin} must hold one token and nothing else, with no quotes or spaces")));
    }
    let mut header = HeaderValue::try_from(format!("Bearer {token}")).expect("it is printable ASCII");
    header.set_sensitive(true);
    Ok(Some(header))
}
