//! How the kernel should read a file. `docs/cache.md` describes the paths.

/// What the kernel can do.
#[derive(Clone, Copy, Default)]
pub struct Kernel {
    pub passthrough: bool,
    pub no_open: bool,
    /// A file that was opened for direct I/O can still be mapped.
    pub direct_mmap: bool,
}

#[derive(Clone, Copy)]
pub struct Facts {
    pub is_large: bool,
    /// More has been read than RAM can hold twice.
    pub is_beyond_ram: bool,
    /// All of it, and checked.
    pub is_cached: bool,
    /// Programs use its pages, which each open and each mapping for direct I/O would drop.
    pub is_paged: bool,
}

impl Facts {
    /// For small files that fit in RAM, the page cache is faster.
    pub fn suit_passthrough(self) -> bool {
        self.is_large || self.is_beyond_ram
    }

    /// For a file that is not passed through: whether to keep it out of the page cache, where it would be a second copy.
    pub fn suit_direct_io(self, kernel: Kernel) -> bool {
        kernel.direct_mmap && !self.is_paged && (self.is_beyond_ram || (self.is_large && !self.is_cached))
    }
}
