#include "textflag.h"

// func cpuid(leaf uint32) (eax, ebx uint32)
TEXT ·cpuid(SB), NOSPLIT, $0-16
	MOVL leaf+0(FP), AX
	XORL CX, CX
	CPUID
	MOVL AX, eax+8(FP)
	MOVL BX, ebx+12(FP)
	RET

// func StoreFence()
TEXT ·StoreFence(SB), NOSPLIT, $0-0
	SFENCE
	RET

// func streamLines(dst, src *byte, length int)
TEXT ·streamLines(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ length+16(FP), CX

line:
	MOVOU  (SI), X0
	MOVOU  16(SI), X1
	MOVOU  32(SI), X2
	MOVOU  48(SI), X3
	MOVNTO X0, (DI)
	MOVNTO X1, 16(DI)
	MOVNTO X2, 32(DI)
	MOVNTO X3, 48(DI)
	ADDQ   $64, SI
	ADDQ   $64, DI
	SUBQ   $64, CX
	JG     line
	SFENCE
	RET

// FLUSH applies an instruction to each line of the CX bytes at DI.
#define FLUSH(instruction) \
	ADDQ DI, CX      \
	ANDQ $~63, DI    \
line:                \
	instruction (DI) \
	ADDQ $64, DI     \
	CMPQ DI, CX      \
	JB   line        \
	SFENCE

// func clwbLines(start *byte, length int)
TEXT ·clwbLines(SB), NOSPLIT, $0-16
	MOVQ start+0(FP), DI
	MOVQ length+8(FP), CX
	FLUSH(CLWB)
	RET

// func clflushoptLines(start *byte, length int)
TEXT ·clflushoptLines(SB), NOSPLIT, $0-16
	MOVQ start+0(FP), DI
	MOVQ length+8(FP), CX
	FLUSH(CLFLUSHOPT)
	RET

// func clflushLines(start *byte, length int)
TEXT ·clflushLines(SB), NOSPLIT, $0-16
	MOVQ start+0(FP), DI
	MOVQ length+8(FP), CX
	FLUSH(CLFLUSH)
	RET
