! Usage: save FILE BYTES. Writes a field with an unformatted record for each column.
program save
  use iso_fortran_env, only: int64, real64, output_unit
  implicit none
  integer, parameter :: rows = 4096
  real(real64), allocatable :: field(:, :)
  character(4096) :: path, argument
  integer(int64) :: bytes, row, column
  integer :: unit

  call get_command_argument(1, path)
  call get_command_argument(2, argument)
  read (argument, *) bytes
  allocate (field(rows, bytes / (8 * rows)))
  do concurrent (column = 1:size(field, 2), row = 1:rows)
    field(row, column) = sqrt(real(column * rows + row, real64))
  end do

  call announce('saving')
  open (newunit=unit, file=trim(path), form='unformatted', status='new', action='write')
  do column = 1, size(field, 2)
    write (unit) field(:, column)
  end do
  close (unit)
  call announce('saved')
contains
  subroutine announce(word)
    character(*), intent(in) :: word
    write (output_unit, '(a)') word
    flush (output_unit)
  end subroutine
end program
