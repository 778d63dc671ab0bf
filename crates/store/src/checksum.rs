//! The checksums that stores keep and take.

use base64::prelude::{BASE64_STANDARD, Engine};
use crc_fast::{CrcAlgorithm, Digest};
use md5::{Digest as _, Md5};
use sha1::Sha1;
use sha2::Sha256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    Crc32,
    Crc32c,
    Crc64,
    Md5,
    Sha256,
    /// How git names a file of this size: the SHA-1 of a header and the bytes.
    GitBlob(u64),
}

/// Of a whole object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum {
    pub algorithm: Algorithm,
    digest: Vec<u8>,
}

impl Checksum {
    pub(crate) fn new(algorithm: Algorithm, digest: Vec<u8>) -> Option<Self> {
        (digest.len() == algorithm.length()).then_some(Self { algorithm, digest })
    }

    /// A checksum of parts' checksums, which ends in their count, is not base64 and so gives None.
    pub(crate) fn parse(algorithm: Algorithm, base64: &str) -> Option<Self> {
        Self::new(algorithm, BASE64_STANDARD.decode(base64).ok()?)
    }

    /// Whether a mismatch proves damage. On some stores an ETag only looks like an MD5.
    pub fn is_dependable(&self) -> bool {
        self.algorithm != Algorithm::Md5
    }

    pub fn matches(&self, bytes: &[u8]) -> bool {
        let mut hasher = self.algorithm.hasher();
        hasher.update(bytes);
        hasher.finish() == *self
    }

    pub(crate) fn base64(&self) -> String {
        BASE64_STANDARD.encode(&self.digest)
    }
}

impl Algorithm {
    fn length(self) -> usize {
        match self {
            Self::Crc32 | Self::Crc32c => 4,
            Self::Crc64 => 8,
            Self::Md5 => 16,
            Self::GitBlob(_) => 20,
            Self::Sha256 => 32,
        }
    }

    pub fn hasher(self) -> Hasher {
        let crc = |algorithm| State::Crc(Box::new(Digest::new(algorithm)));
        let state = match self {
            Self::Crc32 => crc(CrcAlgorithm::Crc32IsoHdlc),
            Self::Crc32c => crc(CrcAlgorithm::Crc32Iscsi),
            Self::Crc64 => crc(CrcAlgorithm::Crc64Nvme),
            Self::Md5 => State::Md5(Md5::new()),
            Self::Sha256 => State::Sha256(Sha256::new()),
            Self::GitBlob(size) => State::Sha1(Sha1::new_with_prefix(format!("blob {size}\0"))),
        };
        Hasher { algorithm: self, state }
    }
}

enum State {
    Crc(Box<Digest>),
    Md5(Md5),
    Sha1(Sha1),
    Sha256(Sha256),
}

pub struct Hasher {
    algorithm: Algorithm,
    state: State,
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.state {
            State::Crc(digest) => digest.update(bytes),
            State::Md5(digest) => digest.update(bytes),
            State::Sha1(digest) => digest.update(bytes),
            State::Sha256(digest) => digest.update(bytes),
        }
    }

    pub fn finish(self) -> Checksum {
        let digest = match self.state {
            State::Crc(digest) => digest.finalize().to_be_bytes()[8 - self.algorithm.length()..].to_vec(),
            State::Md5(digest) => digest.finalize().to_vec(),
            State::Sha1(digest) => digest.finalize().to_vec(),
            State::Sha256(digest) => digest.finalize().to_vec(),
        };
        Checksum { algorithm: self.algorithm, digest }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_check_values_come_out() {
        let cases = [
            (Algorithm::Crc32, "cbf43926"),
            (Algorithm::Crc32c, "e3069283"),
            (Algorithm::Crc64, "ae8b14860a799888"),
            (Algorithm::Md5, "25f9e794323b453885f5181f1b624d0b"),
            (Algorithm::Sha256, "15e2b0d3c33891ebb0f1ef609ec419420c20e320ce94c65fbc8c3312448eb225"),
            (Algorithm::GitBlob(9), "e2e107ac61ac259b87c544f6e7a4eb03422c6c21"),
        ];
        for (algorithm, expected) in cases {
            let mut hasher = algorithm.hasher();
            hasher.update(b"123456789");
            assert_eq!(Some(hasher.finish()), Checksum::new(algorithm, hex::decode(expected).unwrap()));
        }
        assert_eq!(Checksum::parse(Algorithm::Crc32c, "4waSgw==-3"), None);
    }
}
