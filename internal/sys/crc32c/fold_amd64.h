// FINISH leaves in AX the checksum of the 256 bytes that end at DI.
#define FINISH \
	VZEROUPPER            \
	XORL   AX, AX         \
	MOVQ   $-256, CX      \
word:                     \
	CRC32Q (DI)(CX*1), AX \
	ADDQ   $8, CX         \
	JL     word           \
	NOTL   AX
