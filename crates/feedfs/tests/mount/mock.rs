//! An HTTP server on loopback that answers with a function, and keeps what it was asked.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;

use parking_lot::Mutex;

pub struct Mock {
    pub url: String,
    /// Each with its headers and its body.
    pub requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// An answer's text may begin with headers and an empty line.
    pub fn start(answer: impl Fn(&str) -> (u16, String) + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = mock.requests.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (mut reader, mut request) = (BufReader::new(&stream), String::new());
                while reader.read_line(&mut request).is_ok_and(|length| length > 2) {}
                // A client may give up before it has asked, as when a second try is overtaken.
                if request.is_empty() {
                    continue;
                }
                let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                let _ = reader.take(length.unwrap_or(0)).read_to_string(&mut request);
                let (status, body) = answer(&request);
                let (headers, body) = body.split_once("\r\n\r\n").unwrap_or(("server: mock", &body));
                requests.lock().push(request);
                let _ = write!(
                    &stream,
                    "HTTP/1.1 {status} X\r\n{headers}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                    body.len()
                );
            }
        });
        mock
    }

    /// A store of any of the three kinds, with no objects.
    pub fn empty_store() -> Self {
        Self::start(|request| match request.lines().next().unwrap_or("") {
            line if line.contains("list-type") => (200, "<ListBucketResult></ListBucketResult>".into()),
            line if line.contains("comp=list") => (200, "<EnumerationResults></EnumerationResults>".into()),
            _ => (200, r#"{"kind": "storage#objects"}"#.into()),
        })
    }

    pub fn last(&self) -> String {
        self.requests.lock().last().cloned().unwrap_or_default()
    }
}
