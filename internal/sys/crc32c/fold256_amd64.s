#include "textflag.h"
#include "fold_amd64.h"

// Y0 to Y7 hold one block that has the same remainder as all the blocks so far.
// AX is the sum, SI the source, DI the destination and CX the bytes left.

// EACH applies step to every pair of vectors in a block, and moves on.
#define EACH(step, keep) \
	step(0, Y0, Y1, keep)   \
	step(64, Y2, Y3, keep)  \
	step(128, Y4, Y5, keep) \
	step(192, Y6, Y7, keep) \
	ADDQ $256, SI           \
	ADDQ $256, DI

// The processor's own prefetching stops at each page.
#define LOAD(at, a, b, keep) \
	PREFETCHT0 (at+2048)(SI)  \
	VMOVDQU    at(SI), a      \
	VMOVDQU    (at+32)(SI), b \
	keep(at, a, b, keep)

#define STORE(at, a, b, keep) \
	VMOVDQU a, at(DI) \
	VMOVDQU b, (at+32)(DI)

#define SKIP(at, a, b, keep)

#define CARRY(folded, next) \
	VPCLMULQDQ $0x00, Y8, folded, Y9     \
	VPCLMULQDQ $0x11, Y8, folded, folded \
	VPXOR      next, Y9, Y9              \
	VPXOR      Y9, folded, folded

#define MERGE(at, a, b, keep) \
	LOAD(at, Y10, Y11, keep) \
	CARRY(a, Y10)            \
	CARRY(b, Y11)

// FOLD ends by summing the one block that is left, from the frame.
#define FOLD(keep) \
	VBROADCASTI128 ·foldFactors(SB), Y8 \
	EACH(LOAD, keep)                    \
	NOTL           AX                   \
	VMOVD          AX, X9               \
	VPXOR          Y9, Y0, Y0           \
	SUBQ           $256, CX             \
block:                                  \
	EACH(MERGE, keep)                   \
	SUBQ           $256, CX             \
	JG             block                \
	MOVQ           SP, DI               \
	EACH(STORE, SKIP)                   \
	FINISH

// func fold256(sum uint32, src []byte) uint32
TEXT ·fold256(SB), NOSPLIT, $256-36
	MOVL sum+0(FP), AX
	MOVQ src_base+8(FP), SI
	MOVQ src_len+16(FP), CX
	FOLD(SKIP)
	MOVL AX, ret+32(FP)
	RET

// func foldCopy256(sum uint32, dst, src []byte) uint32
TEXT ·foldCopy256(SB), NOSPLIT, $256-60
	MOVL sum+0(FP), AX
	MOVQ dst_base+8(FP), DI
	MOVQ src_base+32(FP), SI
	MOVQ src_len+40(FP), CX
	FOLD(STORE)
	MOVL AX, ret+56(FP)
	RET
